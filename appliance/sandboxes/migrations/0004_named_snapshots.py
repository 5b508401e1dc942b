import django.db.models.deletion
import django.utils.timezone
from django.conf import settings
from django.db import migrations, models

import appliance.sandboxes.models


class Migration(migrations.Migration):
    dependencies = [
        ("sandboxes", "0003_fill_new_fields"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.AddField(
            model_name="sandbox",
            name="auto_resume",
            field=models.BooleanField(default=False),
        ),
        migrations.AddField(
            model_name="sandbox",
            name="from_snapshot",
            field=models.CharField(blank=True, max_length=20),
        ),
        migrations.AddField(
            model_name="sandbox",
            name="from_snapshot_name",
            field=models.CharField(blank=True, max_length=64),
        ),
        migrations.CreateModel(
            name="Snapshot",
            fields=[
                ("number", models.BigAutoField(primary_key=True, serialize=False)),
                ("id", models.CharField(default=appliance.sandboxes.models.new_id, max_length=20, unique=True)),
                ("name", models.CharField(max_length=64)),
                ("owner_name", models.CharField(max_length=64)),
                ("token_id", models.CharField(blank=True, max_length=64)),
                (
                    "state",
                    models.CharField(
                        choices=[
                            ("saving", "Saving"),
                            ("ready", "Ready"),
                            ("failed", "Failed"),
                            ("lost", "Lost"),
                            ("removed", "Removed"),
                        ],
                        default="saving",
                        max_length=10,
                    ),
                ),
                ("error", models.TextField(blank=True)),
                ("sandbox", models.CharField(max_length=20)),
                ("source_vm", models.CharField(blank=True, max_length=20)),
                ("saved_id", models.CharField(blank=True, max_length=20)),
                ("size_mib", models.IntegerField(default=0)),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("image", models.CharField(max_length=64)),
                ("image_digest", models.CharField(max_length=71)),
                ("vcpus", models.IntegerField()),
                ("memory_mib", models.IntegerField()),
                ("disk_mib", models.IntegerField()),
                ("placeholder_seed", models.CharField(max_length=64)),
                ("image_config", models.JSONField(default=dict)),
                ("env", models.JSONField(default=dict)),
                (
                    "owner",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="+",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
            ],
            options={
                "indexes": [models.Index(fields=["state"], name="snapshot_state")],
            },
        ),
    ]
