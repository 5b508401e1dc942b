"""The multiplexer's two ends as real processes, and its host end against a guest that breaks every rule."""

import contextlib
import hashlib
import os
import random
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from appliance.machines.qemu import RELAY
from appliance.unixsockets import short_name
from rootfs import multiplexer as mux
from rootfs.multiplexer import CLOSE, CREDIT, DATA, EOF, HELLO, MAX_PAYLOAD, OPEN, WINDOW, frame
from tests.machines.launchers import eventually

GUEST = """
import socket, sys
from rootfs.multiplexer import Multiplexer
Multiplexer(int(sys.argv[1]), socket.socket(fileno=int(sys.argv[2])), sys.argv[3], host=False).run()
"""
GREETING = mux.HEADER.size + MAX_PAYLOAD + 1 + len(frame(HELLO, 0, bytes(16)))


class Bench:
    """The sockets `to-agent` and `to-gateway` lead across the link, to the listeners `agent` and `gateway`."""

    def __init__(self, folder, stack):
        self.folder, self.stack = folder, stack
        self.host_end, self.guest_end = (self.keep(end) for end in socket.socketpair())
        self.agent, self.gateway = self.listen("agent"), self.listen("gateway")

    def keep(self, sock):
        sock.settimeout(30)
        return self.stack.enter_context(sock)

    def listen(self, name):
        listener = self.keep(socket.socket(socket.AF_UNIX))
        (self.folder / name).unlink(missing_ok=True)
        with short_name(self.folder / name) as address:
            listener.bind(address)
        listener.listen(1024)
        return listener

    def connect(self, name):
        connection = self.keep(socket.socket(socket.AF_UNIX))
        with short_name(self.folder / name) as address:
            connection.connect(address)
        return connection

    def accept(self, listener):
        return self.keep(listener.accept()[0])

    def spawn(self, command, link, listener, *rest):
        descriptors = (link.fileno(), listener.fileno())
        process = subprocess.Popen(
            [sys.executable, *command, *map(str, descriptors), *rest],
            cwd=self.folder,
            env=os.environ | {"PYTHONPATH": os.path.dirname(os.path.dirname(mux.__file__))},
            pass_fds=descriptors,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
        )
        self.stack.enter_context(process)
        self.stack.callback(process.kill)
        return process

    def start_relay(self):
        return self.spawn([RELAY, "vm"], self.host_end, self.listen("to-agent"), "gateway", str(os.geteuid()))

    def start_guest(self):
        return self.spawn(["-c", GUEST], self.guest_end, self.listen("to-gateway"), "agent")

    def pose_as_guest(self):
        """Starts the relay and answers its greeting, for a test that then writes frames by hand."""
        relay = self.start_relay()
        self.guest_end.sendall(read_exactly(self.guest_end, GREETING).lstrip(b"\0"))
        return relay


def read_exactly(stream, size):
    data = b""
    while len(data) < size:
        chunk = stream.recv(size - len(data))
        assert chunk
        data += chunk
    return data


def read_all(stream):
    with stream.makefile("rb") as file:
        return file.read()


def send_and_end(stream, data):
    stream.sendall(data)
    stream.shutdown(socket.SHUT_WR)


@pytest.fixture
def bench(tmp_path):
    with contextlib.ExitStack() as stack:
        yield Bench(tmp_path, stack)


@pytest.fixture
def linked(bench):
    bench.start_guest()
    bench.relay = bench.start_relay()
    bench.connect("to-agent").close()
    bench.accept(bench.agent).close()
    return bench


def test_many_streams_carry_their_own_bytes_both_ways_at_once(linked):
    sizes = [0, 1, MAX_PAYLOAD, WINDOW, WINDOW + 1, 3 << 20]
    with ThreadPoolExecutor(8 * len(sizes)) as pool:
        checks = []
        for seed, size in enumerate(sizes):
            for name, listener in (("to-agent", linked.agent), ("to-gateway", linked.gateway)):
                near, far = linked.connect(name), linked.accept(listener)
                for writer, reader in ((near, far), (far, near)):
                    data = random.Random(seed + writer.fileno()).randbytes(size)
                    pool.submit(send_and_end, writer, data)
                    checks.append((pool.submit(read_all, reader), data))
        for received, sent in checks:
            assert hashlib.sha256(received.result()).digest() == hashlib.sha256(sent).digest()


def test_a_reply_follows_a_half_close(linked):
    client, server = linked.connect("to-gateway"), linked.accept(linked.gateway)
    send_and_end(client, b"question")
    assert read_all(server) == b"question"
    server.sendall(b"answer")
    server.close()
    assert read_all(client) == b"answer"


def test_a_refusal_reaches_a_client_that_is_still_writing(linked):
    client, server = linked.connect("to-gateway"), linked.accept(linked.gateway)
    server.sendall(b"403")
    server.close()
    with pytest.raises(ConnectionError):
        client.sendall(bytes(64 << 20))
    assert client.recv(3) == b"403"


def test_a_stalled_reader_stops_its_writer_and_nobody_else(linked):
    writer, _stalled = linked.connect("to-gateway"), linked.accept(linked.gateway)
    writer.settimeout(0.5)
    with pytest.raises(TimeoutError):
        writer.sendall(bytes(8 * WINDOW))
    send_and_end(linked.connect("to-gateway"), b"through")
    assert read_all(linked.accept(linked.gateway)) == b"through"


def test_a_stream_closes_when_nobody_listens(linked):
    linked.gateway.close()
    assert read_all(linked.connect("to-gateway")) == b""


def test_closed_streams_leave_no_descriptor(linked):
    for _ in range(2 * mux.MAX_GUEST_STREAMS):
        with linked.connect("to-gateway") as client, linked.accept(linked.gateway) as server:
            client.sendall(b"x")
            assert server.recv(1) == b"x"
    # Its standard three, the link, the listener and the poller.
    eventually(lambda: len(os.listdir(f"/proc/{linked.relay.pid}/fd")) == 6)


@pytest.mark.parametrize("cut", [1, mux.HEADER.size - 1, mux.HEADER.size, 500, mux.HEADER.size + MAX_PAYLOAD])
def test_a_new_relay_takes_over_in_the_middle_of_a_frame(bench, cut):
    bench.start_guest()
    bench.host_end.sendall(frame(OPEN, 2) + frame(DATA, 2, b"whole") + frame(DATA, 2, b"x" * MAX_PAYLOAD)[:cut])
    old = bench.accept(bench.agent)
    bench.guest_end.sendall(frame(DATA, 2, b"the tail of a frame that was on its way out")[7:])
    bench.start_relay()
    send_and_end(bench.connect("to-agent"), b"fresh")
    assert read_all(bench.accept(bench.agent)) == b"fresh"
    assert read_all(old) == b"whole"


@pytest.mark.parametrize(
    ("frames", "complaint"),
    [
        (frame(99, 1), "unknown kind"),
        (frame(HELLO, 0), "unknown kind"),
        (bytes(100), "closing byte"),
        (mux.HEADER.pack(DATA, 1, MAX_PAYLOAD + 1) + b"x", "too long"),
        (frame(OPEN, 2), "not free"),
        (frame(OPEN, 1) * 2, "not free"),
        (frame(OPEN, 1) + frame(CREDIT, 1, b"\0\0\0\1"), "never sent"),
        (frame(OPEN, 1) + frame(EOF, 1) + frame(DATA, 1, b"x"), "beyond"),
        (frame(OPEN, 1) + frame(DATA, 1, bytes(MAX_PAYLOAD)) * 64, "beyond"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_guest_that_breaks_a_rule_ends_its_relay(bench, frames, complaint):
    relay = bench.pose_as_guest()
    bench.host_end.close()
    with contextlib.suppress(ConnectionError):
        bench.guest_end.sendall(frames)
    assert relay.wait(30) == 1
    assert complaint in relay.stderr.read().decode()


def test_a_guest_gets_a_bounded_number_of_streams(bench):
    bench.pose_as_guest()
    numbers = range(1, 2 * mux.MAX_GUEST_STREAMS + 2, 2)
    bench.guest_end.sendall(b"".join(frame(OPEN, number) for number in numbers))
    refusal = frame(CLOSE, numbers[-1])
    assert read_exactly(bench.guest_end, len(refusal)) == refusal


def test_a_guest_that_never_reads_is_no_longer_read(bench):
    relay = bench.pose_as_guest()
    # Beyond the limit each OPEN earns a CLOSE, which the relay has to queue.
    bench.guest_end.sendall(b"".join(frame(OPEN, 2 * number + 3) for number in range(mux.MAX_GUEST_STREAMS)))
    bench.guest_end.settimeout(1)
    with pytest.raises(TimeoutError):
        for _ in range(8 * mux.FLOOD // len(burst := frame(OPEN, 1) * 1000)):
            bench.guest_end.sendall(burst)
    assert relay.poll() is None


def test_the_relay_ends_with_its_vm(bench):
    relay = bench.pose_as_guest()
    bench.guest_end.close()
    assert relay.wait(30) == 0
