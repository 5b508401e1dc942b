"""Turns every outgoing TCP connection into a stream to the gateway that begins with `CONNECT name:port`."""

import asyncio
import contextlib
import resource
import socket
import struct
import subprocess
import threading
from collections.abc import Awaitable, Callable, Coroutine

from . import hangups
from .resolver import OWN_ADDRESS, RESOLVER, Resolver

Dial = Callable[[], Awaitable[socket.socket]]

_PORT = 61001  # Above the ports that the kernel hands out, and none that servers are fond of.
_ORIGINAL_DESTINATION = 80
_GREETING_PATIENCE = 30
_BUFFER = 1 << 16
_MOST_CONNECTIONS = 1024
_ROUTES = f"""
link set lo up
address replace {OWN_ADDRESS}/32 dev lo
route replace default dev lo src {OWN_ADDRESS}
"""
_IPV6_ROUTES = "route replace local default dev lo\n"
# A packet that is dropped on its way out fails the call that sent it, so UDP and ICMP never wait for a timeout.
_RULES = f"""
table inet fumehood {{
    chain capture {{
        type nat hook output priority -100
        ip daddr {{ 127.0.0.0/8, {OWN_ADDRESS} }} return
        ip6 daddr ::1 return
        meta l4proto tcp redirect to :{_PORT}
    }}
    chain refuse {{
        type filter hook output priority 0
        meta l4proto tcp accept
        ip daddr {{ 127.0.0.0/8, {OWN_ADDRESS} }} accept
        ip6 daddr ::1 accept
        drop
    }}
}}
"""


def start(dial: Dial, resolver: Resolver) -> None:
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (16384, 524288))
    subprocess.run(["ip", "-batch", "-"], input=_ROUTES.encode(), check=True)
    subprocess.run(["nft", "-f", "-"], input=_RULES.encode(), check=True)
    capture = _Capture(dial, resolver)
    capture.listen(socket.AF_INET, "127.0.0.1")
    if subprocess.run(["ip", "-6", "-batch", "-"], input=_IPV6_ROUTES.encode(), check=False).returncode == 0:
        capture.listen(socket.AF_INET6, "::1")
    threading.Thread(target=capture.loop.run_forever, daemon=True).start()


class _Capture:
    def __init__(self, dial: Dial, resolver: Resolver) -> None:
        self.loop = asyncio.new_event_loop()
        self._dial = dial
        self._resolver = resolver
        self._tasks: set[asyncio.Task[None]] = set()
        self._questions = socket.socket(type=socket.SOCK_DGRAM)
        self._questions.bind((RESOLVER, 53))
        self._questions.setblocking(False)
        self.loop.add_reader(self._questions, self._answer)

    def listen(self, family: socket.AddressFamily, address: str) -> None:
        listener = socket.socket(family)
        listener.bind((address, _PORT))
        listener.listen(_MOST_CONNECTIONS)
        listener.setblocking(False)
        self._spawn(self._accept(listener))

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        task = self.loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _answer(self) -> None:
        with contextlib.suppress(OSError):
            query, asker = self._questions.recvfrom(1500)
            if answer := self._resolver.answer(query):
                self._questions.sendto(answer, asker)

    async def _accept(self, listener: socket.socket) -> None:
        while True:
            try:
                client, _ = await self.loop.sock_accept(listener)
            except OSError:
                await asyncio.sleep(0.05)
                continue
            if len(self._tasks) > _MOST_CONNECTIONS:
                _reset(client)
            else:
                self._spawn(self._relay(client))

    def _destination(self, client: socket.socket) -> str:
        if client.family == socket.AF_INET6:
            raw = client.getsockopt(socket.IPPROTO_IPV6, _ORIGINAL_DESTINATION, 28)
            address = socket.inet_ntop(socket.AF_INET6, raw[8:24])
            host = f"[{address}]"
        else:
            raw = client.getsockopt(socket.IPPROTO_IP, _ORIGINAL_DESTINATION, 16)
            address = socket.inet_ntoa(raw[4:8])
            host = self._resolver.name_of(address) or address
        port = int.from_bytes(raw[2:4])
        if (address, port) == client.getsockname()[:2]:
            raise ConnectionRefusedError("this connection was meant for the agent's own port")
        return f"{host}:{port}"

    async def _relay(self, client: socket.socket) -> None:
        """Whatever goes wrong, the client sees a reset: a clean end would pass for a whole answer."""
        try:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            destination = self._destination(client)
            with await asyncio.wait_for(self._dial(), _GREETING_PATIENCE) as gateway:
                gateway.setblocking(False)
                early = await asyncio.wait_for(self._greet(gateway, destination), _GREETING_PATIENCE)
                await self.loop.sock_sendall(client, early)
                async with asyncio.TaskGroup() as both_ways:
                    both_ways.create_task(self._send(client, gateway))
                    both_ways.create_task(self._receive(gateway, client))
        except (OSError, ExceptionGroup):
            _reset(client)
        finally:
            client.close()

    async def _greet(self, gateway: socket.socket, destination: str) -> bytes:
        """Returns what the gateway sent after its greeting."""
        await self.loop.sock_sendall(gateway, f"CONNECT {destination} HTTP/1.1\r\n\r\n".encode())
        received = b""
        while b"\r\n\r\n" not in received and len(received) < _BUFFER:
            if not (data := await self.loop.sock_recv(gateway, _BUFFER)):
                break
            received += data
        head, whole, early = received.partition(b"\r\n\r\n")
        if not whole or head.split()[:2] != [b"HTTP/1.1", b"200"]:
            raise ConnectionRefusedError("the gateway refused the connection")
        return early

    async def _send(self, client: socket.socket, gateway: socket.socket) -> None:
        while data := await self.loop.sock_recv(client, _BUFFER):
            try:
                await self.loop.sock_sendall(gateway, data)
            except OSError:
                # The gateway may refuse an upload part-way. Its reason must reach the client before the reset does.
                await asyncio.sleep(1)
                raise
            await asyncio.sleep(0)  # Sockets that are always ready never yield to other connections.
        with contextlib.suppress(OSError):
            await hangups.pass_on(client, gateway)

    async def _receive(self, gateway: socket.socket, client: socket.socket) -> None:
        while data := await self.loop.sock_recv(gateway, _BUFFER):
            await self.loop.sock_sendall(client, data)
            await asyncio.sleep(0)
        client.shutdown(socket.SHUT_WR)


def _reset(client: socket.socket) -> None:
    with client, contextlib.suppress(OSError):
        client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
