"""The trail is found by what people see and type: a short id, another letter case, `today`."""

from datetime import UTC, datetime, timedelta

import pytest

from appliance.audit import chain, times
from tests.accounts import make_caller
from tests.audit.support import request
from tests.console.support import Console, words

pytestmark = pytest.mark.usefixtures("coder")
MINE, THEIRS = "3f9c01aa" + "1" * 12, "3f9c02bb" + "2" * 12


@pytest.fixture
def bot(coder):
    bot = make_caller("ci-bot", "coder", "agent")
    chain.append([request(actor="ci-bot", task=MINE), request(actor="other", task=THEIRS, profile="none")])
    return bot


@pytest.mark.parametrize(
    "typed", [{"task": "3f9c01aa"}, {"sandbox": " 3F9C01AA "}, {"agent": "CI-bot"}, {"profile": "Coding"}]
)
def test_it_is_found_by_every_way_in(api, admin, bot, typed):
    reply = api(admin).get("events/", **typed).json()
    assert ([event["task"] for event in reply["results"]], reply.get("notes")) == ([MINE], None)
    console = Console(admin)
    assert [event.task for event in console.get("audit/", **typed).context["page"].rows] == [MINE]
    for export in (api(admin).get("events/export/", **typed), console.get("audit/export/", **typed)):
        text = b"".join(export.streaming_content).decode()
        assert MINE in text and THEIRS not in text


def test_a_subject_is_found_in_any_case(api, admin, bot):
    assert api(admin).get("events/", subject="Profile:CODING").json()["results"][0]["subject"] == "profile:coding"


def test_the_start_of_two_ids_is_refused(api, admin, bot):
    reply = api(admin).get("events/", task="3f9c")
    assert reply.status_code == 400 and "more than one id" in reply.json()["detail"]


@pytest.mark.parametrize(
    ("typed", "note"),
    [
        ({"agent": "ci-bto"}, 'there is no agent or user "ci-bto"; did you mean "ci-bot"?'),
        ({"profile": "nope"}, 'there is no profile "nope"'),
        ({"secret": "nope"}, 'there is no secret "nope"'),
        ({"task": "ffffffff"}, 'there is no task or sandbox "ffffffff"'),
        ({"kind": "egres"}, 'did you mean "egress"?'),
        ({"subject": "coding"}, 'no event has the subject "coding"'),
    ],
)
def test_a_name_that_does_not_exist_is_said_not_to(api, admin, bot, typed, note):
    assert note in api(admin).get("events/", **typed).json()["notes"][0]
    assert note[1:] in words(Console(admin).get("audit/", **typed))


def test_an_agent_finds_its_own_and_learns_nothing_of_others(api, bot):
    assert [event["task"] for event in api(bot).get("events/", task="3f9c").json()["results"]] == [MINE]
    assert len(api(bot).get("events/", agent="CI-BOT").json()["results"]) == 1
    refused = api(bot).get("events/", task="3f9c02")
    assert refused.status_code == 404 and THEIRS not in refused.content.decode()
    assert "notes" not in api(bot).get("events/", secret="nope").json()


@pytest.mark.parametrize(("word", "days"), [("today", 0), (" Yesterday ", 1)])
def test_days_have_names(word, days):
    now = datetime(2026, 3, 1, 14, 30, tzinfo=UTC)
    start = datetime(2026, 3, 1, tzinfo=UTC) - timedelta(days)
    assert times.parse(word, "since", now=now) == start
    assert times.parse(word, "until", end_of_day=True, now=now) == start + timedelta(1)
