"""P8: a change acts on running sandboxes, open connections included. So do lockdown and the tripwire."""

import asyncio
import dataclasses
import http.client
import threading

import pytest

from appliance.policy import compile_profile
from tests.gateway.rig import API, PATIENCE, until
from tests.upstreams import Server


@pytest.fixture
def api(rig):
    """Starts each reply, and ends it once `finish` is set."""

    def handler(call):
        call.start()
        server.finish.wait(PATIENCE * 2)
        call.chunk(b"the end")
        call.chunk(b"")

    server = rig.upstream(handler)
    server.finish = threading.Event()
    rig.callback(server.finish.set)
    return server


CHANGES = {
    "rule removed": lambda rig, guest, api: guest.regrant(False, profile=compile_profile()),
    "deny added": lambda rig, guest, api: guest.regrant(False, profile=compile_profile([api.url], [API])),
    "secret withdrawn": lambda rig, guest, api: guest.regrant(False, secrets=[]),
    "grant withdrawn": lambda rig, guest, api: rig.change(False, grants=[]),
    "lockdown": lambda rig, guest, api: rig.change(False, lockdown=True),
    "host entry removed": lambda rig, guest, api: rig.change(False, hosts={}),
    "host entry moved": lambda rig, guest, api: rig.change(False, hosts={API: "127.0.0.2"}),
    "CA removed": lambda rig, guest, api: rig.change(False, trusted_cas=[]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_stream_that_is_no_longer_allowed_is_cut_by_polling_alone(rig, api, change):
    guest = rig.sandbox(api.url, secrets=[rig.secret(api.url)])
    reply = guest.to(api).start().head()

    CHANGES[change](rig, guest, api)

    with pytest.raises(http.client.IncompleteRead):
        reply.read()
    assert rig.results()[0]["detail"]["error"] in ("revoked", "closed")


def test_a_stream_that_is_still_allowed_goes_on(rig, api):
    guest = rig.sandbox(api.url, secrets=[rig.secret(api.url)])
    kept, cut = guest.to(api).start("/kept").head(), guest.to(api).start("/cut").head()

    guest.regrant(profile=compile_profile([f"{api.url}/kept"]), secrets=[rig.secret(api.url, value="rotated")])

    with pytest.raises(http.client.IncompleteRead):
        cut.read()
    api.finish.set()
    assert kept.read() == b"the end"


def test_a_tunnel_is_cut_at_both_ends(rig):
    db = rig.enter_context(Server(lambda sock: sock.recv(1)))
    rig.change(hosts={API: "127.0.0.1"})
    guest = rig.sandbox(f"tcp://{API}:{db.port}")
    tunnel = guest.open(API, db.port, tls=False)
    until(lambda: db.connections)

    rig.change(lockdown=True)

    assert tunnel.rest() == b""
    until(lambda: db.open_connections == 0)
    assert b"X-Fumehood-Reason: lockdown" in guest.connect(API, db.port)[1]


def test_a_request_that_waits_for_its_event_is_not_sent_once_it_is_no_longer_allowed(rig, api):
    guest, committing, release = rig.sandbox(api.url), threading.Event(), threading.Event()
    rig.before_commit = lambda: (committing.set(), release.wait(PATIENCE))
    line = guest.to(api).start()
    committing.wait(PATIENCE)

    guest.regrant(profile=compile_profile())
    assert line.reply().denied == "not_allowed"
    release.set()

    assert (rig.results()[0]["detail"]["error"], api.connections) == ("revoked", 0)


def test_a_new_rule_and_a_lifted_lockdown_act_on_an_open_connection(rig):
    api = rig.upstream()
    guest = rig.sandbox()
    line = guest.to(api)
    assert line.ask().denied == "not_allowed"

    rig.change(lockdown=True)
    guest.regrant(profile=compile_profile([api.url]))
    assert line.ask().denied == "lockdown"

    rig.change(lockdown=False)
    assert line.ask().status == 200


def test_the_tripwire_counts_distinct_unmuted_destinations_and_cuts_the_sandbox_off(rig, api):
    guest = rig.sandbox(api.url, mute=["*.vendor.example"], stop_after_denials=3)
    bystander = rig.sandbox(api.url, stop_after_denials=3)
    stream = guest.to(api).start().head()
    for host in ("a.example", "a.example", "a.example", "a.vendor.example", "b.vendor.example", "b.example"):
        guest.open(host).ask()
    assert [event["muted"] for event in rig.requests(7)[1:]] == [False, False, False, True, True, False]
    assert rig.trips == []
    attempts = iter([lambda: 1 / 0])
    rig.before_trip = lambda: next(attempts, lambda: None)()

    assert guest.open("c.example").ask().denied == "not_allowed"

    with pytest.raises(http.client.IncompleteRead):
        stream.read()
    assert (guest.get(api).status, bystander.to(api).start().head().status) == (403, 200)
    [(sandbox, why)] = until(lambda: rig.trips)
    assert sandbox == guest.grant.sandbox and "3 distinct destinations" in why


def test_the_tripwire_goes_on_counting_after_a_pause(rig):
    guest = rig.sandbox(stop_after_denials=2)
    guest.regrant(task="")
    guest.open("a.example").ask()

    rig.change(grants=[])
    rig.listen("resumed")
    guest.regrant(vm_id="resumed")
    guest.open("b.example").ask()

    until(lambda: rig.trips)


def test_the_tripwire_goes_on_from_what_an_earlier_gateway_stored(make_rig):
    first, second = make_rig(), make_rig()
    guest = first.sandbox(stop_after_denials=3)
    for host in ("a.example", "b.example", "a.example"):
        guest.open(host).ask()
    assert first.counted == [(guest.grant.sandbox, host, 443) for host in ("a.example", "b.example")]

    guest = second.sandbox(stop_after_denials=3, denied=frozenset(entry[1:] for entry in first.counted))
    guest.open("b.example").ask()
    assert second.trips == []
    guest.open("c.example").ask()

    until(lambda: second.trips)


def test_a_tripwire_that_went_off_just_before_a_restart_still_stops_the_sandbox(rig, api):
    guest = rig.sandbox(api.url, stop_after_denials=1, denied=frozenset({("a.example", 443)}))

    assert guest.get(api).denied == "limit"
    assert "a destination was denied" in until(lambda: rig.trips)[0][1]


def test_a_listener_is_fetched_until_it_is_there_and_again_in_a_new_epoch(rig):
    api = rig.upstream()
    guest = rig.sandbox(api.url)
    line, vm_id = guest.to(api), guest.grant.vm_id

    del rig.listeners[vm_id]
    rig.launcher_epoch += 1
    until(lambda: len(rig.fetched) > 2)
    rig.listen(vm_id)

    assert (guest.get(api).status, line.ask().status) == (200, 200)


def test_a_secret_that_is_rotated_while_the_gateway_connects_is_sent_with_its_new_value(rig):
    api, dial, rotated = rig.upstream(), rig.gateway._shared.dial, threading.Event()

    async def slow_dial(address, port):
        sock = await dial(address, port)
        await asyncio.to_thread(rotated.wait, 20)
        return sock

    rig.gateway._shared.dial = slow_dial
    guest = rig.sandbox(api.url, secrets=[rig.secret(api.url)])
    line = guest.to(api).start()
    until(lambda: rig.sockets)

    guest.regrant(secrets=[rig.secret(api.url, value="the-new-value")])
    rig.on_loop(rotated.set)

    assert line.reply().status == 200
    assert api.requests[0].headers["Authorization"] == "Bearer the-new-value"


@pytest.mark.parametrize("send_to", ["/", "/elsewhere"])
def test_a_secret_that_gets_its_value_after_a_request_was_recorded_is_not_sent(rig, send_to):
    api, held, go = rig.upstream(), threading.Event(), threading.Event()
    guest = rig.sandbox(api.url, secrets=[dataclasses.replace(rig.secret(api.url), sealed=None)])
    rig.before_commit = lambda: (held.set(), go.wait(20))
    line = guest.to(api).start()
    assert held.wait(20)

    guest.regrant(secrets=[rig.secret(api.url + send_to)])
    rig.on_loop(go.set)

    assert (line.reply().error, api.requests) == ("closed", [])
