"""Finding work, running a task again, moving a sandbox's deadline, and what a page says of how it went."""

from datetime import timedelta

import pytest
from django.utils import timezone

from appliance.access import roles
from appliance.audit import chain
from appliance.sandboxes import lifecycle, transitions
from appliance.sandboxes.models import Image, Sandbox
from tests.accounts import CODER, make_caller
from tests.console.support import Console, events, sent_back, words, work_of

REPEATED = ("command", "env", "labels", "artifact_globs", "workdir", "root", "profile", "secrets", "image", "timeout")


def finished(caller, **fields):
    return work_of(caller, state="succeeded", image_digest=Image.objects.get(name="base").digest, **fields)


def as_a_browser_sends(fields):
    return {name: value.replace("\n", "\r\n") if isinstance(value, str) else value for name, value in fields.items()}


@pytest.mark.parametrize(
    "command",
    [["ls", "-l", "a b", "", "$HOME", "it's"], ["sh", "-c", " a\nb\n"], ["printf", "a\r\nb"], ["bash", "-c", "x; y"]],
)
def test_an_untouched_form_runs_the_same_task(console, admin, coder, base_image, command):
    odd = {"env": {"A": " a\nb"}, "labels": {" a=b": "c"}, "artifact_globs": [" out "], "workdir": "/tmp/a "}
    task = finished(admin, command=command, profile="coding", secrets=["llm-key"], root=True, timeout=77, **odd)
    page = console.get("tasks/_new/", like=task.id)
    assert "will not be the same" not in words(page)
    typed = {
        name: value.replace("\r\n", "\n") if name == "command" else value for name, value in sent_back(page).items()
    }
    console.post(f"tasks/_new/?like={task.id}", **as_a_browser_sends(typed))
    again = Sandbox.objects.exclude(pk=task.pk).get()
    assert [getattr(again, name) for name in REPEATED] == [getattr(task, name) for name in REPEATED]


def test_an_edited_argument_list_still_gets_no_shell(console, admin, base_image):
    address = f"tasks/_new/?like={finished(admin, command=['echo', 'a']).id}"
    fields = console.fields(address)
    assert "no closing quotation" in words(console.post(address, **fields | {"command": "echo 'a"}))
    console.post(address, **fields | {"command": "echo 'a b' $HOME"})
    assert Sandbox.objects.latest("pk").command == ["echo", "a b", "$HOME"]


def test_each_difference_from_the_earlier_task_is_named(agent, operator, base_image):
    odd = {"env": {"DB_PASSWORD": "hunter2"}, "profile": "coding", "secrets": ["llm-key"], "timeout": 10**7}
    task = work_of(agent, state="failed", image_digest="sha256:earlier", **odd)
    chain.record("task.started", **task.event_fields, detail={"files": ["data.csv"]})
    text = words(Console(operator).get("tasks/_new/", like=task.id))
    for difference in (
        "Enter them again: DB_PASSWORD",
        "Add them again: data.csv",
        "may not use the profile coding",
        "may not use the secret llm-key",
        "image base has been replaced",
        "timeout of 10,000,000 is over your limit",
    ):
        assert difference in text
    assert "hunter2" not in text


def test_an_image_that_is_gone_is_not_replaced_by_another(console, admin, base_image):
    page = console.get("tasks/_new/", like=finished(admin, image="tool").id)
    assert "The image tool no longer exists" in words(page)
    assert page.context["form"].fields["image"].choices[0] == ("", "Choose one")


@pytest.fixture
def running(system, coder, base_image):
    """A user's console and their sandbox, which has used 100 of its 3,000 seconds. The role allows 3,600."""
    owner, now = make_caller("dev", "coder", "user"), timezone.now()
    times = {"started_at": now - timedelta(seconds=100), "deadline": now + timedelta(seconds=2900)}
    return Console(owner), owner, work_of(owner, "sandbox", timeout=3000, **times)


def moved_by(console, sandbox, **fields):
    address = f"sandboxes/{sandbox.id}/extend/"
    page = console.post(address, **console.fields(address) | fields)
    return round((Sandbox.objects.get(pk=sandbox.pk).deadline - sandbox.deadline).total_seconds() / 10) * 10, page


def test_extending_shows_the_deadline_and_adds_what_the_role_allows(running):
    console, _, sandbox = running
    text = words(console.get(f"sandboxes/{sandbox.id}/extend/"))
    assert f"{sandbox.deadline:%H:%M:%S} UTC" in text and "up to 10 min can be added" in text
    assert moved_by(console, sandbox)[0] == 600
    assert "no more can be added" in words(console.get(f"sandboxes/{sandbox.id}/extend/"))
    moved, page = moved_by(console, sandbox, seconds=60)
    assert moved == 600 and "over the limit" in page.context["form"].errors["seconds"][0]
    assert len(events("access.refused")) == 1


def test_time_that_a_program_added_while_the_dialog_was_open_stays(running, system):
    console, owner, sandbox = running
    roles.save(system, "coder", CODER | {"limits": {}})
    opened = console.fields(f"sandboxes/{sandbox.id}/extend/")
    assert owner.still_valid()
    lifecycle.extend(owner, sandbox.id, 12_900)
    assert moved_by(console, sandbox, **opened)[0] == 10_000 + 1800


def test_a_sandboxs_time_leaves_out_its_pauses(console, admin):
    now = timezone.now()
    times = {"started_at": now - timedelta(seconds=150), "resumed_at": now - timedelta(seconds=12), "ended_at": now}
    phases = {"state_since": now, "phase_seconds": {"running": 50, "paused": 100}}
    text = words(console.get(f"sandboxes/{work_of(admin, 'sandbox', 'destroyed', **times, **phases).id}/"))
    assert "Ran for50 s" in text and "Paused for1 min 40 s" in text


def test_a_page_says_who_ended_the_work_or_what_did(console, agent, operator):
    task, starved = work_of(agent, state="queued"), work_of(agent)
    lifecycle.end(operator, "task", task.id, "wrong branch")
    assert "Cancelled by operator: wrong branch" in words(console.get(f"tasks/{task.id}/"))
    transitions.finish(starved, "failed", "it ran out of memory, of which its VM has 512 MiB")
    assert "It ran out of memory" in words(console.get(f"tasks/{starved.id}/"))


def test_whoever_may_contain_cancels_a_task_that_they_cannot_see(agent):
    task = work_of(agent, state="queued", command=["secret-plan"])
    console = Console(make_caller("guard", {"permissions": ["tasks.submit", "work.contain"]}, "user"))
    page = console.client.post(f"/console/tasks/{task.id}/cancel/", follow=True)
    assert "was cancelled" in words(page) and "secret-plan" not in words(page) and page.status_code == 200
    assert Sandbox.objects.get().state == "cancelled"


@pytest.mark.parametrize("kind", ["task", "sandbox"])
def test_work_is_found_by_a_part_of_what_names_it(console, agent, system, kind):
    wanted = work_of(agent, kind, profile="coding", labels={"ticket": "T-1042"}, command=["pytest", "-k", "Login"])
    other = work_of(make_caller("nightly", "coder"), kind)
    longer = work_of(make_caller("nightly-2", "coder"), kind)

    def found(**query):
        return console.get("tasks/" if kind == "task" else "sandboxes/", **query).context["page"].rows

    for text in ("CI-b", "t-104", "ticket=T-1042", "login PYTEST", wanted.id[:8].upper()):
        assert found(q=text) == [wanted], text
    assert found(owner="CI") == found(profile="cod") == [wanted]
    assert found(owner="nightly") == [other] and found(owner="night") == [longer, other] and not found(q="absent")


def test_a_role_shows_the_numbers_that_its_work_gets(console, system, monkeypatch):
    monkeypatch.setenv("FUMEHOOD_MAX_TIMEOUT", "5000")
    roles.save(system, "odd", {"limits": {"memory_mib": 256, "timeout": 9000}, "defaults": {"timeout": 8000}})
    text = words(console.get("roles/odd/"))
    assert "Memory (MiB) 256 256 " in text
    assert "Timeout (seconds) 5,000Lowered from 8,000 5,000The host's; the role's is 9,000" in text


def test_a_deadline_comes_forward_only_when_asked(running):
    console, _, sandbox = running
    moved, page = moved_by(console, sandbox, seconds=-5000)
    assert moved == 0 and "destroy it" in words(page)
    assert moved_by(console, sandbox, seconds=-900)[0] == -900
