"""Process 1 of the workload's namespaces: it forks for the agent, passes signals on and reaps.

The agent lives outside, so `pkill python` or `kill -9 -1` cannot reach it. Each child is forked before its command
is known and waits for its order, which takes the fork out of the time that a start takes.
"""

import contextlib
import errno
import fcntl
import marshal
import os
import resource
import select
import signal
import socket
import struct
import termios
from typing import Any, NoReturn

from . import linux

NUMBER = struct.Struct("i")


def run(root: str, requests: socket.socket) -> NoReturn:
    """Each request carries three descriptors: for reports and signals, for the order, and of the cgroup to join."""
    _enter(root)
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_DFL)
    alarm, ringer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(ringer, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    children: dict[socket.socket, int] = {}
    requests.send(b"ready")
    while True:
        sources: list[Any] = [requests, alarm, *children]
        for source in select.select(sources, [], [])[0]:
            if source is requests:
                _fork(requests, children)
            elif source == alarm:
                os.read(alarm, 4096)
                _reap(children)
            elif source in children:
                _pass_signal(source, children)


def _enter(root: str) -> None:
    """Makes the image the real root, as `switch_root` does: a mere chroot may not create user namespaces."""
    linux.name_process("fumehood")
    linux.unshare(linux.CLONE_NEWNS)
    linux.mount("none", "/", flags=linux.MS_RECURSIVE_PRIVATE)
    os.chdir(root)
    linux.mount("proc", "proc", "proc", linux.MS_NOSUID_NODEV_NOEXEC)
    linux.mount(".", "/", flags=linux.MS_MOVE)
    os.chroot(".")
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (65536, 524288))


def _fork(requests: socket.socket, children: dict[socket.socket, int]) -> None:
    _, descriptors, _, _ = socket.recv_fds(requests, 1, 3)
    if not descriptors:
        os._exit(0)
    reports, orders, cgroup = socket.socket(fileno=descriptors[0]), descriptors[1], descriptors[2]
    try:
        pid = os.fork()
    except OSError:
        reports.close()
    else:
        if pid == 0:
            try:
                _stand_by(orders, cgroup)
            finally:
                os._exit(126)
        children[reports] = pid
        _report(reports, pid)
    os.close(orders)
    os.close(cgroup)


def _report(reports: socket.socket, number: int) -> None:
    with contextlib.suppress(OSError):
        reports.send(NUMBER.pack(number), socket.MSG_NOSIGNAL)


def _reap(children: dict[socket.socket, int]) -> None:
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            for reports in [reports for reports, pid in children.items() if pid == ended[0]]:
                code = os.waitstatus_to_exitcode(ended[1])
                _report(reports, code if code >= 0 else 128 - code)
                del children[reports]
                # Closing over an unread signal would reset the socket, and lose the report.
                reports.shutdown(socket.SHUT_RD)
                with contextlib.suppress(OSError):
                    while reports.recv(NUMBER.size):
                        pass
                reports.close()


def _pass_signal(reports: socket.socket, children: dict[socket.socket, int]) -> None:
    message = b""
    with contextlib.suppress(OSError):
        message = reports.recv(NUMBER.size)
    if not message:
        del children[reports]
        reports.close()
        return
    (number,) = NUMBER.unpack(message)
    try:
        os.killpg(children[reports], number)
    except ProcessLookupError:
        os.kill(children[reports], number)


def _stand_by(orders: int, cgroup: int) -> None:
    os.setsid()
    os.write(cgroup, b"0")
    with contextlib.suppress(OSError):
        os.write(os.open("/proc/self/oom_score_adj", os.O_WRONLY), b"500")
    os.closerange(3, orders)
    os.closerange(orders + 1, 1 << 20)
    source = socket.socket(fileno=orders)
    length, streams, _, _ = socket.recv_fds(source, NUMBER.size, 3)
    order = marshal.loads(source.recv(NUMBER.unpack(length)[0], socket.MSG_WAITALL))
    for target, stream in enumerate(streams):
        os.dup2(stream, target)
    os.closerange(3, 1 << 20)
    _execute(**order)


def _execute(
    argv: list[str], env: dict[str, str], cwd: str, uid: int, gid: int, groups: list[int], terminal: bool
) -> None:
    name = cwd
    try:
        if terminal:
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        os.setgroups(groups)
        os.setgid(gid)
        os.setuid(uid)
        os.chdir(cwd)
        name = argv[0]
        _search_and_run(argv, env)
    except OSError as error:
        missing = error.errno in (errno.ENOENT, errno.ENOTDIR)
        reason = "command not found" if missing else error.strerror
        if missing and error.filename and os.path.isfile(error.filename):
            reason = "its interpreter was not found"
        os.write(2, os.fsencode(f"fumehood: {name}: {reason}\n"))
        os._exit(127 if missing else 126)


def _search_and_run(argv: list[str], env: dict[str, str]) -> None:
    """As execvp does, but by the command's own PATH."""
    name = argv[0]
    failure: OSError = FileNotFoundError(errno.ENOENT, "")
    for path in [name] if "/" in name else [f"{folder or '.'}/{name}" for folder in env["PATH"].split(":")]:
        if "/" in name or os.access(path, os.F_OK):
            try:
                os.execve(path, argv, env)
            except OSError as error:
                if error.errno == errno.ENOEXEC and _is_text(path):
                    os.execve("/bin/sh", ["sh", path, *argv[1:]], env)
                failure = error
    raise failure


def _is_text(path: str) -> bool:
    with open(path, "rb") as program:
        return b"\0" not in program.read(256)
