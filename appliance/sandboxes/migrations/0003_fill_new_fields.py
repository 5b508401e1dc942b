"""Makes the work that release 0.1.0 stored searchable, and lets what it left unfinished go on."""

import json
from itertools import islice

from django.db import migrations

from appliance.sandboxes import keywords


def fill(apps, schema_editor):
    Sandbox, Listing = apps.get_model("sandboxes", "Sandbox"), apps.get_model("sandboxes", "Listing")
    rows = Sandbox.objects.only("owner_name", "profile", "image", "labels", "command").iterator(chunk_size=50)
    listings = (Listing(sandbox_id=row.pk, **keywords.entry(row)) for row in rows)
    while batch := list(islice(listings, 500)):
        Listing.objects.bulk_create(batch)

    for pk in list(Sandbox.objects.filter(state__in=("queued", "starting")).values_list("pk", flat=True)):
        row = Sandbox.objects.get(pk=pk)
        row.request_bytes = len(json.dumps([row.command, row.env, row.labels]))
        if row.state == "starting":  # Its step ended with the old worker, so it is begun again on a new VM.
            row.state, row.vm_id, row.attempts = "queued", "", max(row.attempts - 1, 0)
        if row.parent and not row.started_at:
            parent = Sandbox.objects.filter(id=row.parent, state="running")
            row.source_vm = parent.values_list("vm_id", flat=True).first() or ""
        row.save()


class Migration(migrations.Migration):
    dependencies = [("sandboxes", "0002_leases_timings_and_search")]

    operations = [migrations.RunPython(fill, migrations.RunPython.noop)]
