"""Django's settings for the web process."""

import secrets

from appliance.settings import *  # noqa: F403
from appliance.settings import INSTALLED_APPS, LAYOUT
from webui.api.settings import *  # noqa: F403

# Only the web user can read the stored key. Other users load these settings only to migrate, and sign nothing.
try:
    SECRET_KEY = LAYOUT.session_key.read_text()
except OSError:
    SECRET_KEY = secrets.token_urlsafe(50)

INSTALLED_APPS = [
    *INSTALLED_APPS,
    "django.contrib.sessions",
    "django.contrib.staticfiles",
    "rest_framework",
    "drf_spectacular",
    "drf_spectacular_sidecar",
    "webui.api",
]
ROOT_URLCONF = "webui.urls"
ALLOWED_HOSTS = ["*"]
STATIC_URL = "/static/"
TEMPLATES = [{"BACKEND": "django.template.backends.django.DjangoTemplates", "APP_DIRS": True}]
