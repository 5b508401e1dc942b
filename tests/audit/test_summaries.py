"""The tallies count each request once, however they are brought up to date."""

from datetime import UTC, datetime, timedelta

import pytest
from django.db import OperationalError

from appliance.audit import chain, summaries, tallies
from appliance.audit.models import Denial
from tests.audit.support import denial, request

NOW = datetime(2026, 3, 1, 12, 30, tzinfo=UTC)
EARLIER = NOW - timedelta(hours=2)


@pytest.fixture(params=[5, 5000], autouse=True)
def trail(request, monkeypatch):
    monkeypatch.setattr(tallies, "STEP", request.param)
    fill()


def fill():
    chain.append([request(secrets=["key"], rule="api.corp.example"), denial(path="/a/b/c", count=40)], now=EARLIER)
    tallies.catch_up()
    events = [
        request(secrets=["key"], rule="api.corp.example"),
        {"kind": "egress.result", "request": 3, "host": "api.corp.example"},
        denial(path="/a/b/d", actor="other", method="POST"),
        denial("rare.example", reason="lockdown"),
        denial("noise.example", muted=True, count=500),
        request("docs.example", actor="other", secrets=["key-2"]),
    ]
    chain.append(events, now=NOW)


def test_requests_over_time():
    buckets = summaries.requests_over_time(4, now=NOW)
    assert [(b.start.hour, b.allowed, b.denied) for b in buckets] == [(9, 0, 0), (10, 1, 40), (11, 0, 0), (12, 2, 502)]
    assert [(b.start.hour, b.denied) for b in summaries.requests_over_time(4, step=2, now=NOW)] == [(10, 40), (12, 502)]
    assert tallies.totals() == {"allowed": 3, "denied": 542}


def test_top_denied():
    assert summaries.top_denied(now=NOW) == [
        {"host": "elsewhere.example", "count": 41},
        {"host": "rare.example", "count": 1},
    ]
    assert [row["count"] for row in summaries.top_denied(1, now=NOW)] == [1, 1]


def test_who_reached_what_with_which_secret():
    (reach,) = summaries.reached(secret="key")
    assert (reach.agent, reach.destination, reach.rule) == ("bot", "https://api.corp.example", "api.corp.example")
    assert (reach.count, reach.first, reach.last, reach.last_event) == (2, EARLIER, NOW, 3)
    assert [reach.host for reach in summaries.reached("other")] == ["docs.example", "elsewhere.example"]
    assert summaries.secrets_last_used() == {"key": NOW, "key-2": NOW}
    assert summaries.rule_use(["coding"], "allowed") == {"api.corp.example": NOW}
    assert summaries.first_request(["coding"]) == EARLIER


def test_denials_are_grouped_without_the_muted_and_those_of_a_lockdown():
    tallies.catch_up()
    group = Denial.objects.get()
    assert (group.destination, group.count, group.first, group.last) == ("https://elsewhere.example", 41, EARLIER, NOW)
    assert (group.agents, group.methods, group.path) == (["bot", "other"], ["GET", "POST"], "/a/b/")


def test_a_stretch_that_another_process_has_folded_is_not_counted_again():
    tallies.catch_up()
    tallies._fold(2, 8)
    assert tallies.totals() == {"allowed": 3, "denied": 542}


def test_a_reader_is_answered_when_the_database_cannot_be_written(monkeypatch):
    def locked(*_):
        raise OperationalError("locked")

    monkeypatch.setattr(tallies, "_fold", locked)
    assert summaries.top_denied(now=NOW) == [{"host": "elsewhere.example", "count": 40}]
