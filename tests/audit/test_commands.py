"""The commands, run as a person runs them, against the API on a real socket."""

import csv
import gzip
import json
import os
import subprocess
import sys
import threading

import pytest
from django.db import connection

from appliance.audit import chain
from appliance.cli.trail import describe
from appliance.egress import profiles
from tests.audit.support import denial, request, sql

pytestmark = pytest.mark.django_db(transaction=True)
COMMAND = [sys.executable, "-m", "appliance.cli"]
HOSTILE = "/\x1b[2J\x07\r\n      9  forged\x9b\u202e\x7f"


@pytest.fixture
def fumehood(live_server, admin, monkeypatch):
    monkeypatch.setenv("FUMEHOOD_URL", live_server.url)
    monkeypatch.setenv("FUMEHOOD_TOKEN", admin.token)

    def run(*arguments, code=0, env=None):
        done = subprocess.run([*COMMAND, *map(str, arguments)], input=b"", capture_output=True, env=env, timeout=120)
        assert done.returncode == code, done
        return (done.stdout or done.stderr).decode()

    return run


@pytest.fixture
def signing(signer):
    """Stands in for the gateway's loop."""

    def loop():
        while not stop.wait(0.05):
            signer.tick()
        connection.close()

    stop, thread = threading.Event(), threading.Thread(target=loop)
    thread.start()
    yield
    stop.set()
    thread.join()


def test_a_search_shows_no_control_character(fumehood):
    chain.append([request(secrets=["llm-key"]), denial(path=HOSTILE, detail={HOSTILE: HOSTILE}), *[request()] * 1100])
    (line,) = fumehood("audit", "--denied", "--since", "2h").splitlines()
    assert line.isprintable()
    assert "denied GET https://elsewhere.example/\\x1b[2J" in line
    lines = fumehood("audit", "--json", "--agent", "bot").splitlines()
    assert (len(lines), json.loads(lines[1])["path"], lines[1].isprintable()) == (1102, HOSTILE, True)
    assert [int(line.split()[0]) for line in fumehood("audit", "-n", "2").splitlines()] == [
        chain.head() - 1,
        chain.head(),
    ]
    assert "llm-key" in fumehood("audit", "reach", "--agent", "bot")
    assert "is not a time" in fumehood("audit", "--since", "soon", code=1)
    assert "--task is empty" in fumehood("audit", "--task", "", code=1)


def test_a_change_is_shown_by_its_fields(admin, api):
    profiles.save(admin, "docs", {})
    profiles.save(admin, "docs", {"allow": ["docs.example"]})
    newest = api(admin).get("events/").json()["results"][0]
    assert describe(newest).endswith("profile:docs action=changed fields=allow")


def test_follow_prints_events_as_they_happen(fumehood):
    chain.append([denial("before.example")])
    with subprocess.Popen([*COMMAND, "audit", "--follow", "--denied", "--json"], stdout=subprocess.PIPE) as follower:
        try:
            assert json.loads(follower.stdout.readline())["host"] == "before.example"
            chain.append([request(), denial("after.example")])
            assert json.loads(follower.stdout.readline())["host"] == "after.example"
        finally:
            follower.terminate()
            chain.append([denial()])  # Ends the wait that the server still holds.


def test_an_export_verifies_where_there_is_no_appliance(fumehood, signing, tmp_path):
    (_, denied) = chain.append([request(), denial(path="/\\")])
    trail, key = tmp_path / "trail.jsonl", tmp_path / "key.pem"
    fumehood("audit", "export", "-o", trail)
    key.write_text(fumehood("audit", "key"))
    elsewhere = {"PATH": os.environ["PATH"], "HOME": str(tmp_path)}
    assert "The chain is whole" in fumehood("audit", "verify", trail, "--key", key, env=elsewhere)
    trail.write_bytes(gzip.compress(trail.read_bytes().replace(b'"denied"', b'"allowed"')))
    assert f"broken at event {denied}" in fumehood("audit", "verify", trail, "--key", key, env=elsewhere, code=1)

    (row,) = csv.DictReader(fumehood("audit", "export", "--format", "csv", "--denied").splitlines())
    assert row["host"] == "elsewhere.example"
    sql("DELETE FROM audit_event WHERE id = %s", denied)
    assert f"event {denied} is missing" in fumehood("audit", "verify", code=1)


def test_from_a_denial_to_a_rule_and_its_replay(fumehood, admin, tmp_path):
    profiles.save(admin, "coding", {"allow": ["api.corp.example", "unused.example"]})
    chain.append([request(rule="https://api.corp.example"), denial(path="/pkg")])
    line = fumehood("denials").splitlines()[1]
    assert line.endswith("GET https://elsewhere.example/pkg")

    tried = fumehood("replay", "coding", "--allow", "elsewhere.example", "--remove", "API.corp.example")
    assert "1 that the saved rules allow would be denied, and 1 that they deny would be allowed" in tried
    assert tried.endswith("\n  allow https://unused.example\n")
    site = tmp_path / "site.yaml"
    site.write_text("profiles:\n  coding:\n    allow: unused.example\n")
    assert json.loads(fumehood("replay", "coding", site, "--json"))["newly_denied"] == 1
    site.write_text("profiles:\n  coding:\n    allow: ['*.com']\n")
    assert "line 3: profiles.coding.allow[0]" in fumehood("replay", "coding", site, code=1)

    assert "Allow GET https://elsewhere.example/pkg in" in fumehood("denials", "allow", line.split()[0], code=1)
    assert "allow GET https://elsewhere.example/pkg" in fumehood("denials", "allow", line.split()[0], "--yes")
    assert "GET https://elsewhere.example/pkg" in profiles.get(admin, "coding").allow


def test_what_is_typed_is_found_and_what_does_not_exist_is_said(fumehood, coder):
    chain.append([request(actor="admin", task="3f9c01aa" + "1" * 12), denial("a.vendor.test"), denial("b.vendor.test")])
    assert "api.corp.example" in fumehood("audit", "--task", "3f9c01aa", "--agent", "ADMIN", "--since", "yesterday")
    assert 'there is no agent or user "nobody"' in fumehood("audit", "--agent", "nobody")
    first = json.loads(fumehood("denials", "--search", "A.VEND", "--json"))["id"]
    assert "does not cover" in fumehood("denials", "allow", first, "--rule", "b.vendor.test", code=1)
    assert "deals with 2 groups" in fumehood("denials", "mute", first, "--rule", "*.vendor.test")
