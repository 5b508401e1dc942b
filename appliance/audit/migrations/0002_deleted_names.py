from django.db import migrations, models

KINDS = {"agent": "account", "user": "account", "profile": "profile", "secret": "secret"}
# The bounds on `kind` repeat the condition of its partial index, so that no request is read.
TURNS = """SELECT id, subject, SUBSTR(detail, 12, 7) FROM audit_event
    WHERE kind = 'config.changed' AND (kind < 'egress.request' OR kind > 'egress.result') AND id <= %s ORDER BY id"""


def find_deleted_names(apps, schema_editor):
    """Read them from the events that are in the tallies already. Later ones are read when they are tallied."""
    tallied = apps.get_model("store", "Setting").objects.filter(pk="audit.tallied").first()
    reused = {}
    with schema_editor.connection.cursor() as cursor:
        cursor.execute(TURNS, [tallied.value if tallied else 0])
        for id, subject, action in cursor.fetchall():
            noun, _, name = subject.partition(":")
            if noun not in KINDS:
                continue
            name = f"{KINDS[noun]}:{name}"
            if action == "deleted":
                reused.setdefault(name, 0)
            elif action == "created" and name in reused:
                reused[name] = id
    model = apps.get_model("audit", "DeletedName")
    model.objects.bulk_create(model(name=name, reused_at=id) for name, id in reused.items())


class Migration(migrations.Migration):
    dependencies = [("audit", "0001_initial"), ("store", "0001_initial")]

    operations = [
        migrations.CreateModel(
            name="DeletedName",
            fields=[
                ("name", models.TextField(primary_key=True, serialize=False)),
                ("reused_at", models.BigIntegerField()),
            ],
        ),
        migrations.RunPython(find_deleted_names, migrations.RunPython.noop),
    ]
