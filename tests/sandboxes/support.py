"""Puts work into a state without a VM, by the moves that the life cycle allows."""

import time
from datetime import timedelta

from django.utils import timezone

from appliance.sandboxes import lifecycle, transitions
from appliance.sandboxes.models import new_id


def start(work):
    now = timezone.now()
    assert transitions.move(work, state="starting", vm_id=new_id(), claimed_at=now)
    times = {
        "started_at": now,
        "started_monotonic": time.monotonic(),
        "deadline": now + timedelta(seconds=work.timeout),
    }
    assert transitions.move(work, state="running", **times)
    return work


def running(caller, **request):
    return start(lifecycle.create(caller, request))


def paused(caller, **request):
    sandbox = running(caller, **request)
    assert transitions.move(sandbox, state="pausing", snapshot_id=new_id())
    assert transitions.move(sandbox, state="paused", vm_id="", snapshot_mib=100, deadline=transitions.paused_until())
    return sandbox
