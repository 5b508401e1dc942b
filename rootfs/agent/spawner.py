"""The agent's end of the reaper: keeps one forked child in stock, and turns it into a command on demand."""

import contextlib
import marshal
import os
import select
import signal
import socket
import threading
import traceback

from . import linux, reaper
from .cgroups import Cgroups
from .reaper import NUMBER


class Child:
    """A process in the workload's namespaces. It is readable, for `poll`, once it has ended."""

    def __init__(self, requests: socket.socket, cgroups: Cgroups) -> None:
        self._cgroups = cgroups
        self._cgroup, procs = cgroups.create()
        self._reports, their_reports = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._orders, their_orders = socket.socketpair()
        with their_reports, their_orders, open(procs, "wb", buffering=0):
            socket.send_fds(requests, [b"."], [their_reports.fileno(), their_orders.fileno(), procs])
        if not (report := self._reports.recv(NUMBER.size)):
            self.close()
            raise BlockingIOError("the sandbox has no memory left for another process")
        self.pid: int = NUMBER.unpack(report)[0]

    def fileno(self) -> int:
        return self._reports.fileno()

    def has_ended(self) -> bool:
        poller = select.poll()
        poller.register(self, select.POLLIN)
        return bool(poller.poll(0))

    def execute(self, streams: list[int], **order: object) -> None:
        encoded = marshal.dumps(order)
        # A child that was killed this instant is reported as any killed command is.
        with self._orders, contextlib.suppress(ConnectionError):
            socket.send_fds(self._orders, [NUMBER.pack(len(encoded))], streams)
            self._orders.sendall(encoded)

    def signal(self, number: int) -> None:
        if number == signal.SIGKILL:
            self._cgroups.kill(self._cgroup)
        with contextlib.suppress(OSError):
            self._reports.send(NUMBER.pack(number), socket.MSG_DONTWAIT)

    def exit_code(self) -> int:
        report = self._reports.recv(NUMBER.size)
        return NUMBER.unpack(report)[0] if report else 128 + signal.SIGKILL

    def met_oom_kill(self) -> bool:
        return self._cgroups.met_oom_kill(self._cgroup)

    def close(self) -> None:
        self._reports.close()
        self._orders.close()
        self._cgroups.release(self._cgroup)


class Spawner:
    def __init__(self, root: str, cgroups: Cgroups) -> None:
        self._cgroups = cgroups
        self._lock = threading.Lock()
        self._stock: Child | None = None
        self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs, open("/proc/self/ns/pid", "rb") as own_namespace:
            linux.unshare(linux.CLONE_NEWPID)
            self._reaper = os.fork()
            if self._reaper == 0:
                try:
                    self._requests.close()
                    reaper.run(root, theirs)
                except BaseException:
                    traceback.print_exc()
                os._exit(1)
            # A process cannot start threads while its children would be born in another namespace.
            linux.setns(own_namespace.fileno(), linux.CLONE_NEWPID)

    def open_root(self) -> int:
        """A descriptor of the workload's root, with the mounts that the workload sees."""
        if not self._requests.recv(16):
            raise SystemExit("agent: the image's root could not be entered")
        return os.open(f"/proc/{self._reaper}/root", os.O_DIRECTORY)

    def restock(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._stock = self._stock or Child(self._requests, self._cgroups)

    def take(self) -> Child:
        with self._lock:
            child, self._stock = self._stock, None
            if child and not child.has_ended():
                return child
            if child:
                child.close()
            return Child(self._requests, self._cgroups)

    def wait(self) -> None:
        os.waitpid(self._reaper, 0)
