"""The system calls that the standard library lacks."""

import ctypes
import os

CLONE_FS = 0x200
CLONE_NEWNS = 0x20000
CLONE_NEWPID = 0x20000000
MS_NOSUID_NODEV_NOEXEC = 0xE
MS_MOVE = 0x2000
MS_RECURSIVE_PRIVATE = 0x44000
_PR_SET_NAME = 15

_libc = ctypes.CDLL(None, use_errno=True)


def _checked(result: int, path: str | None = None) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number), path)
    return result


def unshare(flags: int) -> None:
    _checked(_libc.unshare(flags))


def setns(descriptor: int, kind: int) -> None:
    _checked(_libc.setns(descriptor, kind))


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    arguments = os.fsencode(source), os.fsencode(target), kind.encode(), ctypes.c_ulong(flags), options.encode()
    _checked(_libc.mount(*arguments), target)


def name_process(name: str) -> None:
    _checked(_libc.prctl(_PR_SET_NAME, name.encode(), 0, 0, 0))


def inotify_init() -> int:
    return _checked(_libc.inotify_init1(os.O_CLOEXEC | os.O_NONBLOCK))


def inotify_add_watch(descriptor: int, path: str, mask: int) -> int:
    return _checked(_libc.inotify_add_watch(descriptor, os.fsencode(path), mask), path)


def syncfs(descriptor: int) -> None:
    _checked(_libc.syncfs(descriptor))
