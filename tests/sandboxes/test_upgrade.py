"""What the migrations make of work that release 0.1.0 left."""

from importlib import import_module

import pytest
from django.apps import apps

from appliance.sandboxes import lifecycle, queries, submission
from appliance.sandboxes.models import Listing, Sandbox

pytestmark = pytest.mark.django_db


def test_earlier_work_is_found_and_its_starts_and_forks_go_on(agent, worker):
    parent = lifecycle.create(agent, {})
    worker.settle(parent)
    task = submission.submit(agent, {"command": ["pytest"], "labels": {"ticket": "7"}})
    worker.tick()
    half_made = Sandbox.objects.get(state="starting").vm_id
    [copy] = lifecycle.fork(agent, parent.id)
    Listing.objects.all().delete()
    Sandbox.objects.update(source_vm="", request_bytes=0, state_since=None, phase_seconds={})

    import_module("appliance.sandboxes.migrations.0003_fill_new_fields").fill(apps, None)
    assert list(queries.search(agent, "task", text="pytest", labels=["ticket=7"])) == [task]
    assert worker.settle(task, copy) == ["running", "running"]
    assert task.vm_id != half_made
    assert worker.launcher.vms[copy.vm_id] == parent.vm_id
