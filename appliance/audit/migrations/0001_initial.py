from django.db import migrations, models

import appliance.audit.models


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Denial",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("key", models.CharField(max_length=32, unique=True)),
                ("profile", models.TextField(db_index=True)),
                ("scheme", models.TextField()),
                ("host", models.TextField()),
                ("port", models.IntegerField()),
                ("count", models.BigIntegerField(default=0)),
                ("first", models.DateTimeField()),
                ("last", models.DateTimeField()),
                ("last_id", models.BigIntegerField(db_index=True)),
                ("agents", appliance.audit.models.NamesField()),
                ("reasons", appliance.audit.models.NamesField()),
                ("methods", appliance.audit.models.NamesField()),
                ("path", models.TextField()),
            ],
        ),
        migrations.CreateModel(
            name="DeniedHour",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("key", models.CharField(max_length=32, unique=True)),
                ("start", models.DateTimeField(db_index=True)),
                ("host", models.TextField()),
                ("count", models.BigIntegerField(default=0)),
            ],
        ),
        migrations.CreateModel(
            name="Hour",
            fields=[
                ("start", models.DateTimeField(primary_key=True, serialize=False)),
                ("allowed", models.BigIntegerField()),
                ("denied", models.BigIntegerField()),
            ],
        ),
        migrations.CreateModel(
            name="Span",
            fields=[
                ("block", models.BigIntegerField(primary_key=True, serialize=False)),
                ("first", models.DateTimeField()),
                ("last", models.DateTimeField()),
            ],
        ),
        migrations.CreateModel(
            name="Traffic",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("key", models.CharField(max_length=32, unique=True)),
                ("actor", models.TextField(db_index=True)),
                ("profile", models.TextField(db_index=True)),
                ("scheme", models.TextField()),
                ("host", models.TextField()),
                ("port", models.IntegerField()),
                ("verdict", models.TextField()),
                ("rule", models.TextField()),
                ("secrets", appliance.audit.models.NamesField()),
                ("count", models.BigIntegerField(default=0)),
                ("first", models.DateTimeField()),
                ("last", models.DateTimeField()),
                ("last_id", models.BigIntegerField()),
            ],
        ),
        migrations.CreateModel(
            name="Event",
            fields=[
                ("id", appliance.audit.models.SerialField(primary_key=True, serialize=False)),
                ("time", models.DateTimeField()),
                ("kind", models.TextField()),
                ("severity", models.TextField()),
                ("actor", models.TextField()),
                ("token", models.TextField()),
                ("source", models.TextField()),
                ("sandbox", models.TextField()),
                ("task", models.TextField()),
                ("profile", models.TextField()),
                ("verdict", models.TextField()),
                ("reason", models.TextField()),
                ("rule", models.TextField()),
                ("method", models.TextField()),
                ("scheme", models.TextField()),
                ("host", models.TextField()),
                ("port", models.IntegerField()),
                ("path", models.TextField()),
                ("query", appliance.audit.models.NamesField()),
                ("secrets", appliance.audit.models.NamesField()),
                ("request", models.BigIntegerField()),
                ("count", models.BigIntegerField()),
                ("muted", models.BooleanField()),
                ("subject", models.TextField()),
                ("detail", appliance.audit.models.DetailField()),
                ("hash", models.BinaryField()),
            ],
            options={
                "indexes": [
                    models.Index(condition=models.Q(("sandbox__gt", "")), fields=["sandbox"], name="event_sandbox"),
                    models.Index(condition=models.Q(("subject__gt", "")), fields=["subject"], name="event_subject"),
                    models.Index(condition=models.Q(("secrets__gt", "")), fields=["secrets"], name="event_secrets"),
                    models.Index(condition=models.Q(("host__gt", "")), fields=["host"], name="event_host"),
                    models.Index(
                        condition=models.Q(
                            ("kind__lt", "egress.request"), ("kind__gt", "egress.result"), _connector="OR"
                        ),
                        fields=["kind"],
                        name="event_kind",
                    ),
                    models.Index(
                        condition=models.Q(("severity__lt", "info"), ("severity__gt", "info"), _connector="OR"),
                        fields=["severity"],
                        name="event_severity",
                    ),
                    models.Index(
                        condition=models.Q(("verdict__gt", "allowed")), fields=["verdict"], name="event_verdict"
                    ),
                    models.Index(condition=models.Q(("actor__gt", "")), fields=["actor"], name="event_actor"),
                    models.Index(condition=models.Q(("verdict__gt", "")), fields=["profile"], name="event_profile"),
                ],
            },
        ),
    ]
