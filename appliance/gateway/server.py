"""Runs the gateway: keeps its sandboxes in step with the source, and stops cleanly."""

import asyncio
import contextlib
import gc
import logging
import resource
import signal
import socket
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import uvloop

from appliance import heartbeat
from appliance.audit_quota import AuditQuota
from appliance.gateway.certificates import Mint
from appliance.gateway.contract import Sink, Source
from appliance.gateway.door import Door
from appliance.gateway.journal import Journal
from appliance.gateway.keys import Keys
from appliance.gateway.limits import Limits
from appliance.gateway.resolver import Lookup, system_lookup
from appliance.gateway.tenant import Commons, Tenant
from appliance.gateway.upstreams import Dial, system_dial
from appliance.gateway.watchers import ListenerWatcher, PolicyWatcher, Prepared

log = logging.getLogger(__name__)


class Gateway:
    def __init__(
        self,
        source: Source,
        sink: Sink,
        keys: Keys,
        limits: Limits | None = None,
        lookup: Lookup = system_lookup,
        dial: Dial = system_dial,
    ) -> None:
        self.ready = threading.Event()  # set once a policy has been read
        self._sink, self._keys, self._lookup, self._dial = sink, keys, lookup, dial
        self._limits = limits or Limits.configured()
        self._quota = AuditQuota.configured()
        self._loop = uvloop.new_event_loop()
        self._stopping = asyncio.Event()
        self._policy = PolicyWatcher(source, keys, self._limits.poll_seconds, partial(self._call, self._apply))
        self._listeners = ListenerWatcher(source, partial(self._call, self._listen))
        self._tenants: dict[str, Tenant] = {}
        self._doors: dict[str, Door] = {}
        self._trusted_cas: frozenset[str] = frozenset()

    def run(self) -> None:
        """Serves until `stop`, or on the main thread until SIGTERM or SIGINT. Pending events are written first."""
        if threading.current_thread() is threading.main_thread():
            _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
            gc.freeze()  # What was imported need not be walked at every collection.
            gc.set_threshold(20_000)  # Nor what one group of requests holds while it waits for its commit.
            for number in (signal.SIGTERM, signal.SIGINT):
                self._loop.add_signal_handler(number, self._stopping.set)
        with contextlib.closing(self._loop):
            self._loop.run_until_complete(self._serve())

    def wake(self) -> None:
        """Looks at the source now. Any thread may call this."""
        self._policy.wake()

    def stop(self) -> None:
        """Any thread may call this."""
        self._call(self._stopping.set)

    def _call(self, function: Callable[..., object], *arguments: Any) -> None:
        with contextlib.suppress(RuntimeError):  # The gateway has stopped.
            self._loop.call_soon_threadsafe(function, *arguments)

    async def _serve(self) -> None:
        journal = Journal(self._sink, self._quota, self._review)
        mint = Mint(self._keys.ca_key, self._keys.ca_certificate)
        self._commons = Commons(self._limits, journal, mint, self._lookup, self._dial)
        self._policy.start()
        self._listeners.start()
        pace = min(0.5, self._limits.idle_seconds / 4, self._limits.stale_seconds / 4)
        while not self._stopping.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), pace)
            self._sweep()
        self._policy.stop()
        self._listeners.stop()
        await asyncio.gather(*[self._evict(vm_id, "the gateway stopped") for vm_id in list(self._tenants)])
        await journal.close()

    def _apply(self, prepared: Prepared | None) -> None:
        commons = self._commons
        if self._stopping.is_set():
            return
        commons.readable = False  # until all of it is in force
        if prepared is None:
            return self._review()
        changed = prepared.site != commons.site or prepared.trust is not commons.trust
        distrusted = self._trusted_cas - prepared.trusted_cas
        commons.site, commons.trust, self._trusted_cas = prepared.site, prepared.trust, prepared.trusted_cas
        for vm_id in self._tenants.keys() - prepared.grants.keys():
            self._evict(vm_id, "the sandbox may no longer reach anything")
        due = []
        for vm_id, (grant, credentials) in prepared.grants.items():
            if not (tenant := self._tenants.get(vm_id)):
                self._tenants[vm_id] = Tenant(commons, grant, credentials)
            # A profile that has not changed is the same object, and comparing two large ones would hold up the loop.
            elif changed or grant.profile is not tenant.grant.profile or grant != tenant.grant:
                tenant.update(grant, credentials)
                due.append(tenant)
        commons.readable = True
        for tenant in due:
            tenant.review(distrusted=bool(distrusted))
        self._listeners.want(dict(self._tenants))
        self.ready.set()

    def _review(self) -> None:
        for tenant in self._tenants.values():
            tenant.review()

    def _listen(self, vm_id: str, listener: socket.socket) -> None:
        if door := self._doors.pop(vm_id, None):
            door.close()
        if tenant := self._tenants.get(vm_id):
            self._doors[vm_id] = Door(tenant, listener)
        else:
            listener.close()

    def _evict(self, vm_id: str, why: str) -> asyncio.Future[Any]:
        if door := self._doors.pop(vm_id, None):
            door.close()
        tenant = self._tenants.pop(vm_id)
        tenant.cut(why)
        tenant.denials.flush()
        self._commons.remember_denials(tenant)
        gone = asyncio.gather(*[connection.task for connection in tenant.connections], return_exceptions=True)
        gone.add_done_callback(lambda _: tenant.denials.flush())
        return gone

    def _sweep(self) -> None:
        now = time.monotonic()
        if self._commons.readable and now - self._policy.heard > self._limits.stale_seconds:
            log.error("the policy has not been read for %g s, so all egress is denied", self._limits.stale_seconds)
            self._policy.resend = True
            self._apply(None)
        heartbeat.beat("event loop", self._fault())
        # While the journal is broken, folds wait so as not to pile up in it, unless it has nothing else to retry with.
        writable = not self._commons.journal.broken or self._commons.journal.idle
        for tenant in self._tenants.values():
            if writable:
                tenant.denials.tick(tenant.over_quota)
            tenant.pool.prune()
            for connection in tenant.connections:
                connection.check_idle(now)

    def _fault(self) -> str:
        """Says why no sandbox's request can leave, or nothing. A lockdown is no fault."""
        if not self._commons.readable:
            return "it denies all egress, because the policy cannot be read"
        if self._commons.journal.broken:
            return "it denies all egress, because the audit trail cannot be written"
        if self._commons.journal.commit_seconds > self._limits.stale_seconds:
            return "all egress waits, because a write to the audit trail hangs"
        return ""
