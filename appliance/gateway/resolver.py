"""Resolves allowed names, and knows which addresses are this host's own."""

import asyncio
import concurrent.futures
import contextlib
import ipaddress
import re
import socket
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from appliance.errors import Invalid
from appliance.gateway.limits import Limits
from appliance.gateway.protocol.replies import Failure
from appliance.policy import parse_address
from appliance.policy.addresses import Network

Lookup = Callable[[str], Sequence[str]]  # blocking; raises OSError

_AT_ONCE = 8
_KEPT = 256
_MAX_ANSWERS = 16
_LOCAL_ROUTE = re.compile(r"\|-- ([0-9.]+)\n(?: +/.*\n)*? +(/[0-9]+) host LOCAL")


def own_networks() -> frozenset[Network]:
    """The addresses at which this host answers."""
    routes = Path("/proc/self/net/fib_trie").read_text()
    found: set[Network] = {ipaddress.IPv4Network(start + size) for start, size in _LOCAL_ROUTE.findall(routes)}
    with contextlib.suppress(FileNotFoundError):  # IPv6 may be switched off.
        lines = Path("/proc/self/net/if_inet6").read_text().splitlines()
        found |= {ipaddress.IPv6Network(int(line.split()[0], 16)) for line in lines}
    return frozenset(found)


def system_lookup(name: str) -> list[str]:
    # The final dot keeps the resolver from trying its search domains, which would be names that no rule allowed.
    # A name without any dot has no other meaning, and /etc/hosts knows names only without it.
    asked = f"{name}." if "." in name and not _in_hosts_file(name) else name
    return [str(answer[4][0]) for answer in socket.getaddrinfo(asked.encode(), None, type=socket.SOCK_STREAM)]


def _in_hosts_file(name: str) -> bool:
    try:
        lines = Path("/etc/hosts").read_text(errors="replace").lower().splitlines()
    except OSError:
        return False
    return any(name in line.partition("#")[0].split()[1:] for line in lines)


class Resolver:
    """One sandbox's lookups. Each has a thread of its own, so slow ones hold up no other sandbox."""

    def __init__(self, lookup: Lookup, limits: Limits) -> None:
        self._lookup, self._limits = lookup, limits
        self._answers: dict[str, tuple[float, tuple[str, ...]]] = {}
        self._slots = asyncio.Semaphore(_AT_ONCE)

    def known(self, name: str) -> tuple[str, ...] | None:
        expires, addresses = self._answers.get(name, (0, None))
        return addresses if time.monotonic() < expires else None

    async def resolve(self, name: str) -> tuple[str, ...]:
        """At least one address, or Failure."""
        try:
            async with asyncio.timeout(self._limits.connect_seconds):
                await self._slots.acquire()
                if addresses := self.known(name):
                    self._slots.release()
                    return addresses
                answer: concurrent.futures.Future[tuple[str, ...] | Failure] = concurrent.futures.Future()
                threading.Thread(target=lambda: answer.set_result(self._ask(name)), name="lookup", daemon=True).start()
                # The slots bound the threads, so one is held until its thread ends, even if the asker has given up.
                (asked := asyncio.wrap_future(answer)).add_done_callback(lambda _: self._slots.release())
                outcome = await asyncio.shield(asked)
        except TimeoutError:
            raise Failure("timeout", "the lookup of its name timed out") from None
        if isinstance(outcome, Failure):
            raise outcome
        if len(self._answers) >= _KEPT:
            self._answers.clear()
        self._answers[name] = time.monotonic() + self._limits.dns_seconds, outcome
        return outcome

    def _ask(self, name: str) -> tuple[str, ...] | Failure:
        try:
            if addresses := _usable(self._lookup(name)):
                return addresses
        except Exception as error:
            if getattr(error, "errno", None) not in (socket.EAI_NONAME, socket.EAI_NODATA):
                return Failure("no_such_name", "its name cannot be resolved: the name server gave no answer")
        return Failure("no_such_name", "there is no such name")


def _usable(answers: Sequence[str]) -> tuple[str, ...]:
    addresses = []
    for answer in answers:
        with contextlib.suppress(Invalid):
            addresses.append(parse_address(answer.partition("%")[0]))
    return tuple(dict.fromkeys(addresses))[:_MAX_ANSWERS]
