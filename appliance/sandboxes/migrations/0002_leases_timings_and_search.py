import django.db.models.deletion
import django.utils.timezone
from django.conf import settings
from django.db import migrations, models

import appliance.sandboxes.models


class Migration(migrations.Migration):
    dependencies = [
        ("sandboxes", "0001_initial"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.CreateModel(
            name="DeniedDestination",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("sandbox", models.CharField(db_index=True, max_length=20)),
                ("host", models.TextField()),
                ("port", models.IntegerField()),
            ],
        ),
        migrations.CreateModel(
            name="Listing",
            fields=[
                (
                    "sandbox",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        related_name="listing",
                        serialize=False,
                        to="sandboxes.sandbox",
                    ),
                ),
                ("text", models.TextField()),
                ("labels", models.TextField(blank=True)),
                ("command", models.JSONField(default=list)),
            ],
        ),
        migrations.CreateModel(
            name="OpenCommand",
            fields=[
                (
                    "id",
                    models.CharField(
                        default=appliance.sandboxes.models.new_id, max_length=20, primary_key=True, serialize=False
                    ),
                ),
                ("token_id", models.CharField(blank=True, max_length=64)),
                ("source", models.CharField(blank=True, max_length=64)),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
            ],
        ),
        migrations.AddField(
            model_name="sandbox",
            name="end_reason",
            field=models.TextField(blank=True),
        ),
        migrations.AddField(
            model_name="sandbox",
            name="ended_by",
            field=models.CharField(blank=True, max_length=64),
        ),
        migrations.AddField(
            model_name="sandbox",
            name="input_count",
            field=models.IntegerField(default=0),
        ),
        migrations.AddField(
            model_name="sandbox",
            name="lease",
            field=models.CharField(blank=True, max_length=40),
        ),
        migrations.AddField(
            model_name="sandbox",
            name="lease_expires",
            field=models.FloatField(default=0),
        ),
        migrations.AddField(
            model_name="sandbox",
            name="phase_seconds",
            field=models.JSONField(default=dict),
        ),
        migrations.AddField(
            model_name="sandbox",
            name="request_bytes",
            field=models.IntegerField(default=0),
        ),
        migrations.AddField(
            model_name="sandbox",
            name="resumed_at",
            field=models.DateTimeField(null=True),
        ),
        migrations.AddField(
            model_name="sandbox",
            name="source_vm",
            field=models.CharField(blank=True, max_length=20),
        ),
        migrations.AddField(
            model_name="sandbox",
            name="state_since",
            field=models.DateTimeField(null=True),
        ),
        migrations.AddField(
            model_name="sandbox",
            name="stdin",
            field=models.BooleanField(default=False),
        ),
        migrations.AddIndex(
            model_name="sandbox",
            index=models.Index(
                fields=["state", "owner", "kind", "request_bytes", "snapshot_mib"], name="sandbox_quota"
            ),
        ),
        migrations.AddIndex(
            model_name="sandbox",
            index=models.Index(
                condition=models.Q(("lease", ""), _negated=True), fields=["lease"], name="sandbox_leased"
            ),
        ),
        migrations.AddIndex(
            model_name="sandbox",
            index=models.Index(
                condition=models.Q(("source_vm", ""), _negated=True), fields=["source_vm"], name="sandbox_to_copy"
            ),
        ),
        migrations.AddField(
            model_name="opencommand",
            name="sandbox",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.CASCADE, related_name="+", to="sandboxes.sandbox"
            ),
        ),
    ]
