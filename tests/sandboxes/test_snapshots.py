"""Named snapshots, with the real worker and a launcher that only keeps lists."""

from datetime import timedelta

import pytest
from django.utils import timezone

from appliance.access import accounts, roles
from appliance.audit.models import Event
from appliance.catalog import images
from appliance.errors import Conflict, Forbidden, Invalid, NotFound
from appliance.sandboxes import host, lifecycle, queries, snapshots, specs, submission, transitions, tripwire
from appliance.sandboxes.models import DeniedDestination, Image, Snapshot
from tests.accounts import CODER

pytestmark = pytest.mark.django_db

SMALL = {"memory_mib": 256}


@pytest.fixture
def source(agent, worker):
    request = {**SMALL, "env": {"A": "1", "B": "1"}, "labels": {"job": "install"}, "network": {"deny_all": True}}
    sandbox = lifecycle.create(agent, {**request, "profile": "coding", "secrets": ["llm-key"]})
    assert worker.settle(sandbox) == ["running"]
    return sandbox


@pytest.fixture
def take(agent, worker, source):
    def take(name="deps", **more):
        made = snapshots.create(agent, {"sandbox": source.id, "name": name, **more})
        assert worker.settle(made) == ["ready"]
        return made

    return take


def limit(system, agent, **limits):
    roles.save(system, "coder", {**CODER, "limits": limits})
    agent.confirm()


def kinds():
    return list(Event.objects.filter(kind__startswith="snapshot.").order_by("id").values_list("kind", flat=True))


def test_work_has_the_snapshots_machine_and_its_own_request(agent, worker, source, take):
    made, files = take(), source.vm_id
    lifecycle.end(agent, "sandbox", source.id)
    sandbox = lifecycle.create(agent, {"snapshot": "deps", "profile": "none", "secrets": [], "env": {"B": "2"}})
    task = submission.submit(agent, {"snapshot": made.id, "command": ["true"], "secrets": ["llm-key"], **SMALL})
    assert worker.settle(sandbox, task) == ["running", "running"]

    assert worker.launcher.vms == {sandbox.vm_id: files, task.vm_id: files}
    assert (sandbox.memory_mib, sandbox.env, sandbox.from_snapshot) == (256, {"A": "1", "B": "2"}, made.id)
    assert (sandbox.profile, sandbox.secrets, sandbox.labels, sandbox.narrowing) == ("none", [], {}, {})
    assert task.placeholder("llm-key") == source.placeholder("llm-key")
    assert Event.objects.get(kind="task.submitted").detail["snapshot"] == made.id
    assert kinds() == ["snapshot.requested", "snapshot.saved"]


def test_it_is_saved_although_its_sandbox_is_destroyed_and_a_message_is_lost(agent, worker, source):
    made = snapshots.create(agent, {"sandbox": source.id})
    lifecycle.end(agent, "sandbox", source.id)
    with pytest.raises(Conflict, match="is not ready: it is being saved"):
        lifecycle.create(agent, {"snapshot": made.id})
    worker.tick()
    worker.lose_messages()
    assert worker.settle(made) == ["ready"]
    assert (made.name, worker.launcher.saved, worker.launcher.vms) == (made.id, {made.saved_id: source.vm_id}, {})


def test_a_paused_sandbox_shares_its_files_with_the_snapshot(agent, worker, source, take):
    lifecycle.pause(agent, source.id)
    assert worker.settle(source) == ["paused"]
    made = take()
    assert made.saved_id == source.snapshot_id
    lifecycle.resume(agent, source.id)
    assert worker.settle(source, made) == ["running", "ready"]
    assert list(worker.launcher.saved) == [made.saved_id]


def test_a_sandbox_that_policy_stopped_is_not_saved(agent, worker, source):
    made = snapshots.create(agent, {"sandbox": source.id, "name": "deps"})
    transitions.end(source.id, "stopped", "its tripwire")
    assert worker.settle(made) == ["failed"]
    assert (made.error, worker.launcher.saved) == ("it was stopped: its tripwire", {})
    Snapshot.objects.update(created_at=timezone.now() - timedelta(hours=25))
    worker.settle()
    assert kinds() == ["snapshot.requested", "snapshot.failed", "snapshot.removed"]


def test_only_its_owner_makes_it_or_starts_from_it(other_agent, admin, auditor, operator, source, take):
    made = take()
    with pytest.raises(Forbidden, match="only its owner"):
        snapshots.create(admin, {"sandbox": source.id})
    for caller in (other_agent, admin):
        for name in ("deps", made.id):
            with pytest.raises(Invalid, match="there is no snapshot"):
                lifecycle.create(caller, {"snapshot": name})
    with pytest.raises(NotFound):
        snapshots.remove(other_agent, made.id)
    with pytest.raises(Forbidden, match=r"work\.contain"):
        snapshots.remove(auditor, made.id)
    snapshots.remove(operator, made.id)
    assert not Snapshot.objects.exists()


def test_it_gives_nothing_that_the_role_does_not(system, agent, take):
    take()
    with pytest.raises(Invalid, match="has memory_mib 256, which cannot change"):
        lifecycle.create(agent, {"snapshot": "deps", "memory_mib": 512})
    with pytest.raises(Forbidden, match='profile "public" is outside'):
        lifecycle.create(agent, {"snapshot": "deps", "profile": "public"})
    limit(system, agent, memory_mib=200)
    with pytest.raises(Forbidden, match="memory_mib 256 is over"):
        lifecycle.create(agent, {"snapshot": "deps"})
    roles.save(system, "coder", {**CODER, "images": []})
    agent.confirm()
    with pytest.raises(Forbidden, match='image "base" is outside'):
        lifecycle.create(agent, {"snapshot": "deps"})


def test_variables_cannot_pile_up_over_generations(agent, take):
    take()
    with pytest.raises(Invalid, match="more than 256 variables"):
        lifecycle.create(agent, {"snapshot": "deps", "env": {f"V{n}": "" for n in range(255)}})


def test_the_tripwires_count_passes_to_snapshots_and_forks(agent, worker, source, take):
    spent = {(f"{n}.example", 443) for n in range(150)}
    tripwire.store([(source.id, *place) for place in spent])
    take()
    tripwire.store([(source.id, "later.example", 443)])
    [copy] = lifecycle.fork(agent, source.id)
    heir = lifecycle.create(agent, {"snapshot": "deps"})
    snapshots.remove(agent, "deps")
    lifecycle.end(agent, "sandbox", source.id)
    tripwire.prune()
    assert worker.settle(heir, copy) == ["running", "running"]
    tripwire.prune()
    assert tripwire.destinations(heir.id) == spent
    assert tripwire.destinations(copy.id) == spent | {("later.example", 443)}
    assert DeniedDestination.objects.count() == 301


def test_snapshots_and_pauses_share_paused_mib(system, agent, worker, source, take):
    limit(system, agent, paused_mib=256)
    made = take()
    assert made.size_mib == 1
    for refused in (lambda: take("more"), lambda: lifecycle.pause(agent, source.id)):
        with pytest.raises(Forbidden, match="paused_mib 257 is over"):
            refused()
    take(replace=True)


def test_one_that_turns_out_too_large_fails_and_leaves_the_older_one(system, agent, worker, source, take, monkeypatch):
    older, save = take(), worker.launcher.save
    limit(system, agent, paused_mib=300)
    monkeypatch.setattr(worker.launcher, "save", lambda *args, **more: save(*args, **more) * 301 * host.MIB)
    made = snapshots.create(agent, {"sandbox": source.id, "name": "deps", "replace": True})
    assert worker.settle(made, source) == ["failed", "running"]
    assert "paused_mib 301 is over" in made.error
    assert (snapshots.get(agent, "deps"), list(worker.launcher.saved)) == (older, [older.saved_id])


def test_names(agent, worker, source, take):
    older = take()
    refusals = {"deps": "already", "DEPS": "only in case", "base": "name of an image", "0" * 20: "like an id"}
    for name, why in (refusals | {"a b": "is not a name"}).items():
        with pytest.raises((Conflict, Invalid), match=why):
            take(name)
    newer = snapshots.create(agent, {"sandbox": source.id, "name": "deps", "replace": True})
    with pytest.raises(Conflict, match="being saved just now"):
        take(replace=True)
    assert snapshots.get(agent, "deps") == older
    worker.settle()
    assert (list(snapshots.visible(agent)), list(worker.launcher.saved)) == ([newer], [newer.saved_id])


def test_a_removed_snapshot_counts_until_accepted_work_has_started(agent, worker, take):
    take()
    task = submission.submit(agent, {"snapshot": "deps", "command": ["true"]})
    snapshots.remove(agent, "deps")
    assert (list(snapshots.visible(agent)), queries.saved_mib(agent.account.pk)) == ([], 1)
    assert worker.settle(task) == ["running"]
    assert (worker.launcher.saved, queries.saved_mib(agent.account.pk)) == ({}, 0)


def test_a_removal_during_a_request_refuses_it(agent, take, monkeypatch):
    take()
    monkeypatch.setattr(specs, "parse_narrowing", lambda: snapshots.remove(agent, "deps"))
    with pytest.raises(Conflict, match="removed or replaced just now"):
        lifecycle.create(agent, {"snapshot": "deps"})


def test_without_its_files_it_is_lost_until_they_are_back(agent, worker, take):
    made = take()
    files, worker.launcher.saved = worker.launcher.saved, {}
    assert worker.settle(made) == ["lost"]
    with pytest.raises(Conflict, match="a backup does not hold them"):
        lifecycle.create(agent, {"snapshot": "deps"})
    assert queries.saved_mib(agent.account.pk) == 0
    worker.launcher.saved = files
    assert worker.settle(made) == ["ready"]
    assert kinds()[2:] == ["snapshot.lost", "snapshot.found"]


def test_it_goes_with_its_owner(admin, worker, take):
    take()
    accounts.delete(admin, "agent", "ci-bot")
    worker.settle()
    assert (Snapshot.objects.count(), worker.launcher.saved) == (0, {})
    assert Event.objects.get(kind="snapshot.removed").detail["why"] == "its owner was deleted"


def test_its_image_can_be_replaced_but_not_removed(admin, worker):
    old, new = (f"sha256:{digit * 64}" for digit in "12")
    Image.objects.create(name="tools", digest=old, size=1)
    sandbox = lifecycle.create(admin, {"image": "tools"})
    worker.settle()
    snapshots.create(admin, {"sandbox": sandbox.id, "name": "deps"})
    lifecycle.end(admin, "sandbox", sandbox.id)
    worker.settle()
    with pytest.raises(Conflict, match='in use by snapshot "deps" of admin'):
        images.remove(admin, "tools")
    Image.objects.filter(name="tools").update(digest=new)
    assert lifecycle.create(admin, {"snapshot": "deps"}).image_digest == old


def test_a_sandbox_is_made_once_for_each_key(agent, other_agent):
    first = lifecycle.create(agent, SMALL, "key")
    assert lifecycle.create(agent, SMALL, "key") == first != lifecycle.create(other_agent, SMALL, "key")
    with pytest.raises(Conflict, match=f"used for sandbox {first.id}, with another body"):
        lifecycle.create(agent, {}, "key")
