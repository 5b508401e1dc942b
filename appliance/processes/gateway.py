"""The gateway process: the proxy, with the database as its source of grants and its sink for events."""

import json
import logging
import socket
import socketserver
import threading

from django.conf import settings
from django.db import connection

from appliance.audit import chain
from appliance.audit.checkpoints import Signer
from appliance.egress import connection_tests, grants, own_secrets
from appliance.egress.models import Secret
from appliance.errors import Invalid
from appliance.gateway.contract import Event, Grant, Snapshot
from appliance.gateway.keys import Keys
from appliance.gateway.server import Gateway
from appliance.policy import Profile, parse_narrowing
from appliance.sandboxes import host, queries, transitions, tripwire
from appliance.sandboxes.models import BULKY, Sandbox
from appliance.sandboxes.states import State
from appliance.store import generation, notifications
from appliance.store.transactions import snapshot, write_lock
from appliance.unixsockets import short_name

log = logging.getLogger(__name__)

CHECKPOINT_SECONDS = 2
PRUNE_SECONDS = 600


class Source:
    def __init__(self) -> None:
        # By VM. The gateway goes on counting by itself, so each VM's destinations are read once.
        self._denied: dict[str, frozenset[tuple[str, int]]] = {}

    def generation(self) -> int:
        return generation.of_egress()

    @snapshot()
    def load(self) -> Snapshot:
        """Reads one moment's configuration. A mix of two moments could allow what both of them deny."""
        current = generation.of_egress()
        running = Sandbox.objects.filter(state=State.RUNNING, ending="").select_related("owner__role")
        running = running.defer(*(set(BULKY) - {"narrowing"}))
        catalog = grants.Catalog()
        granted = [_grant(one, catalog, self._denied.get(one.vm_id)) for one in running]
        self._denied = {grant.vm_id: grant.denied for grant in granted if grant}
        login = own_secrets.of_section("proxy")
        return Snapshot(
            generation=current,
            lockdown=bool(grants.lockdown()),
            hosts=grants.hosts(),
            trusted_cas=grants.trusted_cas(),
            own_ports=grants.own_ports(),
            grants=[grant for grant in granted if grant],
            proxy=grants.proxy_section(),
            proxy_login=login.for_gateway() if login else None,
        )

    def epoch(self) -> object:
        return host.launcher().status().epoch

    def listener(self, vm_id: str) -> socket.socket:
        return host.launcher().egress(vm_id)


def _grant(sandbox: Sandbox, catalog: grants.Catalog, denied: frozenset[tuple[str, int]] | None) -> Grant | None:
    # The worker stops such work too, but egress must not wait for a worker that may be down.
    if queries.why_not(sandbox.owner, sandbox):
        return None
    try:
        profile = catalog.profile(sandbox.profile)
        narrowing = parse_narrowing(**sandbox.narrowing)
    except Invalid as error:
        log.error("%s has no egress: %s", sandbox, error)
        return None
    return Grant(
        sandbox=sandbox.id,
        task=sandbox.id if sandbox.is_task else "",
        owner=sandbox.owner_name,
        token_id=sandbox.token_id,
        vm_id=sandbox.vm_id,
        profile_name=sandbox.profile,
        profile=profile.compiled,
        narrowing=narrowing,
        secrets=[
            one.for_gateway(sandbox.placeholder(one.name) if one.env else "")
            for one in grants.secrets(profile, sandbox.secrets)
        ],
        stop_after_denials=profile.stop_after_denials,
        denied=tripwire.destinations(sandbox.id) if denied is None else denied,
    )


class Sink:
    def commit(self, events: list[Event]) -> list[int]:
        with write_lock(urgent=True):
            return chain.append(events)

    def count(self, denied: list[tuple[str, str, int]]) -> None:
        tripwire.store(denied)

    def trip(self, sandbox: str, why: str) -> None:
        with write_lock(urgent=True):  # Every sandbox's next commit waits behind this one.
            transitions.end(sandbox, State.STOPPED, why)


def main() -> None:
    keys = Keys.load_or_create(settings.LAYOUT)
    gateway = Gateway(Source(), Sink(), keys)
    stopping = threading.Event()
    signing = threading.Thread(target=_sign, args=(Signer(settings.LAYOUT, keys.checkpoint), stopping), daemon=True)
    signing.start()
    threading.Thread(target=_prune, args=(stopping,), daemon=True).start()
    _serve_tests(gateway)
    notifications.subscribe("generation", gateway.wake)
    notifications.listen("gateway")
    gateway.run()
    stopping.set()
    notifications.notify("checkpoint", "gateway")
    signing.join(5)


def _serve_tests(gateway: Gateway) -> None:
    """Start answering `connection_tests`. An answer has no part of the upstream's reply but its status."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self) -> None:
            asked = json.loads(self.rfile.readline(1 << 16))
            try:
                secrets = [one.for_gateway() for one in Secret.objects.filter(name__in=asked["secrets"], use="")]
            finally:
                connection.close()
            grant = Grant("", "", asked["actor"], asked["token"], "", "", Profile(), secrets=secrets, purpose="test")
            answer = gateway.test(grant, asked["method"], asked["url"], asked["rule"])._asdict()
            del answer["body"]
            self.wfile.write(json.dumps(answer).encode() + b"\n")

    (path := connection_tests.address()).unlink(missing_ok=True)
    with short_name(path) as name:
        server = socketserver.ThreadingUnixStreamServer(name, Handler)
    path.chmod(0o660)
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, args=(60,), name="tests", daemon=True).start()


def _prune(stopping: threading.Event) -> None:
    while not stopping.wait(PRUNE_SECONDS):
        try:
            tripwire.prune()
        except Exception as error:
            log.error("the tripwires' counts of ended sandboxes could not be deleted: %s", error)


def _sign(signer: Signer, stopping: threading.Event) -> None:
    """Sign the head of the chain every few seconds, when an export asks, and once more at the end."""
    with notifications.watching("checkpoint") as wait:
        while True:
            last = stopping.is_set()
            try:
                signer.tick()
            except Exception as error:
                log.error("no checkpoint could be signed: %s", error)
            if last:
                return
            wait(CHECKPOINT_SECONDS)
