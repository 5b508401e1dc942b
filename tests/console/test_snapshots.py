"""Saving a sandbox, starting work from the snapshot, and removing it, in the console."""

import re

from appliance.sandboxes.models import Sandbox, Snapshot
from tests.console.support import words
from tests.sandboxes.support import running


def test_a_snapshot_is_saved_started_from_and_removed(console, admin, base_image):
    source = running(admin, memory_mib=256)
    assert "is not a name" in words(console.post(f"sandboxes/{source.id}/snapshot/", name="two words"))
    assert console.post(f"sandboxes/{source.id}/snapshot/", name="deps").url == "/console/snapshots/"
    assert "take 256 MiB of 32 GiB" in words(console.get("snapshots/"))
    Snapshot.objects.update(state="ready")
    id = Snapshot.objects.get().id

    for kind, more in (("sandboxes", {"on_timeout": "destroy"}), ("tasks", {"command": "true"})):
        address = f"{kind}/_new/?snapshot={id}"
        assert f'href="/console/{address}"' in console.get("snapshots/").content.decode()
        assert re.search("snapshot deps: image base, 1 vCPU, 256.MiB", words(console.get(address)))
        page = console.post(address, **console.fields(address) | more).url
        work = Sandbox.objects.latest("number")
        assert (work.from_snapshot, work.memory_mib) == (id, 256)
        assert "Snapshotdeps" in words(console.client.get(page))

    again = f"tasks/_new/?like={work.id}"
    console.post(again, **console.fields(again))
    assert Sandbox.objects.filter(kind="task", from_snapshot=id).count() == 2
    console.post(f"snapshots/{id}/remove/")
    assert "No snapshots" in words(console.get("snapshots/"))
    assert "It started from the snapshot deps, which is gone" in words(console.get(again))
