"""Creates the tables of traffic tokens, links and their sessions."""

import django.db.models.deletion
import django.utils.timezone
from django.conf import settings
from django.db import migrations, models

import appliance.sandboxes.models


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("sandboxes", "0003_fill_new_fields"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.CreateModel(
            name="Link",
            fields=[
                (
                    "id",
                    models.CharField(
                        default=appliance.sandboxes.models.new_id, max_length=20, primary_key=True, serialize=False
                    ),
                ),
                ("digest", models.CharField(max_length=64, unique=True)),
                ("port", models.IntegerField()),
                ("signed_in", models.BooleanField(default=False)),
                ("token_id", models.CharField(blank=True, max_length=64)),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("expires_at", models.DateTimeField()),
                (
                    "sandbox",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="+", to="sandboxes.sandbox"
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="LinkSession",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("digest", models.CharField(max_length=64, unique=True)),
                ("is_ticket", models.BooleanField(default=True)),
                ("expires_at", models.DateTimeField()),
                (
                    "account",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="+", to=settings.AUTH_USER_MODEL
                    ),
                ),
                (
                    "link",
                    models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name="+", to="ports.link"),
                ),
            ],
        ),
        migrations.CreateModel(
            name="TrafficToken",
            fields=[
                ("digest", models.CharField(max_length=64, primary_key=True, serialize=False)),
                ("token_id", models.CharField(max_length=64)),
                (
                    "sandbox",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="+", to="sandboxes.sandbox"
                    ),
                ),
            ],
        ),
    ]
