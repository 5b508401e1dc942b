"""Old events go to signed archives, the chain still verifies, and a deletion cannot pose as retention."""

import gzip
import io
import json
import os
from dataclasses import asdict, replace
from datetime import UTC, datetime, timedelta

import pytest

from appliance.audit import chain, export, retention, search, signatures, summaries, tallies, verification
from appliance.audit.models import Event
from appliance.audit.search import Filters, Page
from appliance.audit.walk import verify_export
from appliance.store.models import Setting
from tests.audit.support import request, sql


@pytest.fixture(autouse=True)
def trail(signer):
    """Ten events each from 500, 450, 100 and 5 days ago."""
    for days in (500, 450, 100, 5):
        then = datetime.now(UTC) - timedelta(days=days)
        chain.append([request(f"day{days}.example")] * 10, now=then)
        signer.tick(then)
    tallies.catch_up()


def retire(signer):
    retention.prune_events()
    signer.tick()
    return retention.prune_events()


def write_archive(layout, signer, through):
    end = next(signed for signed in signer.ledger.log() if signed.id == through)
    lines = "".join(export.signed_lines(signer.ledger, None, end, through))
    retention.archive_path(layout, 1).write_bytes(gzip.compress(lines.encode()))


def test_old_events_are_archived_and_everything_still_verifies(layout, signer):
    assert retire(signer) == 20
    signer.tick()
    report = verification.verify()
    assert (report.ok, report.archived_through, report.events) == (True, 20, 21)
    assert Event.objects.get(kind="audit.pruned").detail == {"first": 1, "last": 20}
    assert {reach.host for reach in summaries.reached()} == {"day100.example", "day5.example"}
    with gzip.open(retention.archive_path(layout, 1)) as archive:
        assert verify_export(archive, signer.key.public_key()).events == 20
    exported = verify_export(io.BytesIO(b"".join(export.stream(Filters(), "jsonl"))), signer.key.public_key())
    assert (exported.ok, exported.archived_through) == (True, 20)


def test_archives_follow_one_another(layout, signer, monkeypatch):
    monkeypatch.setattr(retention, "EVENTS_PER_ARCHIVE", 10)
    Setting.write("retention", {"audit_days": 60})
    for _ in range(3):
        retire(signer)
    for first in (1, 11, 21):
        with gzip.open(retention.archive_path(layout, first)) as archive:
            report = verify_export(archive, signer.key.public_key())
        assert (report.ok, report.archived_through, report.events) == (True, first - 1, 10)
    assert verification.verify().archived_through == 30


def test_nothing_is_deleted_before_the_gateway_has_signed():
    assert (retention.prune_events(), retention.prune_events()) == (0, 0)
    assert Event.objects.count() == 40


def test_the_chain_goes_on_when_every_event_is_retired(signer, monkeypatch):
    monkeypatch.setenv("FUMEHOOD_AUDIT_MIN_DAYS", "1")
    Setting.write("retention", {"audit_days": 1})
    assert retire(signer) == 40
    signer.tick()
    report = verification.verify()
    assert (report.ok, report.signed_through) == (True, 41)


def test_a_database_writer_cannot_shorten_retention_below_the_hosts_floor(layout, signer):
    Setting.write("retention", {"audit_days": 1})
    write_archive(layout, signer, through=40)
    signer.tick()
    signer.tick()
    assert signer.ledger.anchor() is None
    assert "too young" in Event.objects.get(kind="audit.anchor_refused", severity="alert").detail["why"]


def test_backdated_events_are_no_older_than_their_signature(signer):
    Setting.write("retention", {"audit_days": 30})
    retire(signer)
    chain.append([request()] * 1000, now=datetime(2001, 1, 1, tzinfo=UTC))
    signer.tick()
    assert retire(signer) == 0


@pytest.mark.parametrize("damage", ["edited", "shortened", "garbage"])
def test_an_archive_that_does_not_hold_the_events_gets_no_anchor(layout, signer, damage):
    write_archive(layout, signer, through=20)
    path = retention.archive_path(layout, 1)
    text = gzip.decompress(path.read_bytes())
    damaged = {"edited": text.replace(b"day450", b"day451"), "shortened": b"\n".join(text.splitlines()[:10])}
    path.write_bytes(gzip.compress(damaged[damage]) if damage in damaged else b"not gzip")
    signer.tick()
    assert signer.ledger.anchor() is None
    os.utime(path, (0, 0))
    assert retire(signer) == 20, "a refused archive is written again later"


def test_a_deletion_with_a_made_up_record_of_retention_is_found():
    sql("DELETE FROM audit_event WHERE id <= 20")
    chain.record("audit.pruned", actor="system", detail={"first": 1, "last": 20})
    assert verification.verify().first_bad == 1


@pytest.mark.parametrize("type", [signatures.CHECKPOINT, signatures.ANCHOR])
def test_a_genuine_checkpoint_does_not_serve_as_an_anchor(signer, type):
    sql("DELETE FROM audit_event WHERE id <= 10")
    signatures.write(signer.ledger.anchor_file, asdict(replace(next(signer.ledger.log()), type=type)))
    assert "anchor at event 10 is not signed" in verification.verify().message


def test_an_event_slipped_in_under_the_anchor_is_not_shown(signer):
    retire(signer)
    Event.objects.create(**{**Event.objects.values().get(id=25), "id": 3})
    assert min(search.ids(Filters(), Page())) == 21
    assert json.loads(next(export.stream(Filters(agent="bot"), "jsonl")).splitlines()[0])["id"] == 21


def test_what_the_siem_has_yet_to_get_is_kept(signer):
    Setting.write("siem", {"host": "127.0.0.1"})
    Setting.write("siem.state", {"sent_through": 15})
    assert retire(signer) == 10
