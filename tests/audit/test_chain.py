"""What is appended is stored as it was hashed, whatever it holds."""

import hashlib
import io
import json
import threading
from datetime import UTC, datetime

import pytest
from django.db import connection, transaction
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from appliance.audit import chain, export, form, verification
from appliance.audit.models import Event
from appliance.audit.search import Filters
from appliance.audit.walk import verify_export
from tests.audit.support import request


def test_the_stored_format_is_the_documented_one():
    event = request(query=["q"], secrets=["llm-key"], detail={"b": 1, "a": "é"}, token=7)
    chain.append([event, {"kind": "lockdown.set"}], now=datetime(2026, 3, 1, 14, tzinfo=UTC))
    time, task = "2026-03-01 14:00:00.000000", "a" * 20
    first = (
        f"fumehood-event-1|1|443|0|1|0|{time}|egress.request|info|bot|7||{task}|{task}|coding|allowed|||GET|https"
        '|api.corp.example|/||["q"]|["llm-key"]|{"a":"\\u00e9","b":1}'
    )
    second = f"fumehood-event-1|2|0|0|1|0|{time}|lockdown.set|info" + "|" * 17
    expected = [bytes(32)]
    for text in (first, second):
        expected.append(hashlib.sha256(expected[-1] + text.replace("|", "\0").encode()).digest())
    assert [bytes(event.hash) for event in Event.objects.order_by("id")] == expected[1:]


def test_none_is_left_out_and_unknown_keys_are_kept_in_the_detail():
    event = Event.objects.get(id=chain.record("task.ended", actor=None, port=None, why="done", detail={"code": 0}))
    assert (event.actor, event.port, event.detail) == ("", 0, {"why": "done", "code": 0})


def test_text_is_bounded():
    event = Event.objects.get(id=chain.record("egress.request", path="/" * 100_000))
    assert len(event.path) == chain.LONGEST_TEXT
    assert event.path.endswith("…")


TEXT = st.text(st.characters(codec=None) | st.sampled_from("\0\n\ud800\udc00\u2028"), max_size=8)
VALUE = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXT | st.binary(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT | st.integers(), inner, max_size=3),
    max_leaves=6,
)
EVENT = st.fixed_dictionaries(
    {"kind": TEXT},
    optional={
        "host": TEXT,
        "path": TEXT,
        "token": st.integers() | st.none(),
        "port": st.sampled_from([None, 443, "80"]),
        "query": st.lists(TEXT, max_size=3),
        "muted": st.booleans(),
        "detail": st.dictionaries(TEXT, VALUE),
    },
)


def test_any_event_verifies_here_and_in_an_export(signer):
    @given(EVENT)
    @settings(derandomize=True, max_examples=150, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    def append(event):
        chain.append([event])

    append()
    signer.tick()
    assert verification.verify().signed_through == chain.head() >= 100
    exported = b"".join(export.stream(Filters(), "jsonl"))
    assert verify_export(io.BytesIO(exported), signer.key.public_key()).ok
    assert {tuple(json.loads(line))[: len(form.FIELDS)] for line in exported.splitlines()} == {form.FIELDS}


def test_an_event_goes_with_the_transaction_that_it_joined():
    chain.record("one.kept")
    with pytest.raises(RuntimeError), transaction.atomic():
        chain.record("two.lost")
        raise RuntimeError
    assert chain.record("three.kept") == 2
    assert verification.verify().ok


@pytest.mark.django_db(transaction=True)
def test_writers_at_once_make_one_chain():
    def write():
        for _ in range(15):
            chain.append([request(), request()])
        connection.close()

    threads = [threading.Thread(target=write) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    report = verification.verify()
    assert (report.ok, report.events) == (True, 120)
