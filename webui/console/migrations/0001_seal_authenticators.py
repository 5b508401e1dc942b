"""Seals the authenticators' keys, which 0.1.0 kept as plain hexadecimal."""

from django.db import migrations

from appliance.privileges import as_root
from webui.console import sealed_keys


def seal(apps, schema_editor):
    # SQLite would otherwise leave the plain keys in the free space of its pages.
    schema_editor.execute("PRAGMA secure_delete=ON")
    for device in apps.get_model("otp_totp", "TOTPDevice").objects.exclude(key__startswith=sealed_keys.PREFIX):
        with as_root():
            device.key = sealed_keys.seal(bytes.fromhex(device.key), device.user_id)
        device.save(update_fields=["key"])


class Migration(migrations.Migration):
    dependencies = [("otp_totp", "0003_add_timestamps")]

    operations = [
        migrations.CreateModel(
            name="Authenticator",
            fields=[],
            options={"proxy": True, "indexes": [], "constraints": []},
            bases=("otp_totp.totpdevice",),
        ),
        migrations.RunPython(seal),
    ]
