from django.contrib.auth.base_user import AbstractBaseUser
from django.db import models


class Account(AbstractBaseUser):
    name = models.CharField(max_length=64, unique=True)
    USERNAME_FIELD = "name"
