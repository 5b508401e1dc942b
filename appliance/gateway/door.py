"""Accepts one VM's connections. The socket that they arrive on is the sandbox's identity."""

import asyncio
import logging
import socket

from appliance.gateway.connection import Connection
from appliance.gateway.tenant import Tenant
from appliance.policy import Reason, Request
from appliance.policy.decisions import refusal

log = logging.getLogger(__name__)

_TOLD_WHY = 16  # So many connections beyond the limit get a readable refusal; further ones are just closed.


class Door:
    def __init__(self, tenant: Tenant, listener: socket.socket) -> None:
        self._tenant, self._listener = tenant, listener
        self._loop = asyncio.get_running_loop()
        self._closed = False
        listener.setblocking(False)
        self._open()

    def close(self) -> None:
        self._closed = True
        self._loop.remove_reader(self._listener.fileno())
        self._listener.close()

    def _open(self) -> None:
        if not self._closed:
            self._loop.add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        """One connection in each round of the loop, so that a flood of them cannot fill the round."""
        tenant, most = self._tenant, self._tenant.commons.limits.connections
        try:
            sock, _ = self._listener.accept()
        except (BlockingIOError, ConnectionAbortedError):
            # A listener that was shut down stays readable for ever.
            return self._rest(0.05)
        except OSError as error:
            log.warning("cannot accept a connection of sandbox %s: %s", tenant.grant.sandbox, error)
            return self._rest(1)
        why = f"a sandbox may have {most} connections open"
        if len(tenant.connections) < most:
            Connection(tenant, sock)
        elif len(tenant.connections) < most + _TOLD_WHY:
            within = sum(not connection.limit for connection in tenant.connections) < most
            Connection(tenant, sock, limit="" if within else why)
        else:
            sock.close()
            tenant.note_denial(Request("tcp", "", 0), refusal(Reason.LIMIT, why))

    def _rest(self, seconds: float) -> None:
        self._loop.remove_reader(self._listener.fileno())
        self._loop.call_later(seconds, self._open)
