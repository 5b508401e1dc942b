"""Takes a bootable kernel out of Debian's, and makes the initramfs that finds the system drive."""

import struct
from collections.abc import Iterable
from pathlib import Path

import zstandard

from appliance.errors import Unavailable


def bootable(vmlinuz: bytes) -> bytes:
    """The ELF file inside an x86 bzImage, which both runtimes load directly. An Arm image is bootable as it is."""
    if vmlinuz[0x202:0x206] != b"HdrS":
        return vmlinuz
    offset, length = struct.unpack_from("<II", vmlinuz, 0x248)
    start = (vmlinuz[0x1F1] + 1) * 512 + offset
    try:
        # The last four bytes are the unpacked size.
        return zstandard.ZstdDecompressor().decompressobj().decompress(vmlinuz[start : start + length - 4])
    except zstandard.ZstdError as error:
        raise Unavailable(f"Debian's kernel is not packed with zstd, as this version expects: {error}") from None


def load_order(modules: Path, names: Iterable[str]) -> list[Path]:
    """The files of the named modules, each after those that it needs. A module that is built in has none."""
    needs = {}
    for line in (modules / "modules.dep").read_text().splitlines():
        file, _, others = line.partition(":")
        needs[Path(file).stem] = [*reversed(others.split()), file]
    return [modules / file for file in dict.fromkeys(file for name in names for file in needs.get(name, []))]


def initramfs(init: bytes, busybox: bytes, modules: Iterable[Path]) -> bytes:
    """An uncompressed cpio archive with `init`, busybox, and the modules numbered in the order to load them."""
    entries = [(folder, 0o040755, b"") for folder in ("bin", "dev", "modules", "proc", "system")]
    entries += [("init", 0o100755, init), ("bin/busybox", 0o100755, busybox)]
    entries += [(f"modules/{n:02}-{file.name}", 0o100644, file.read_bytes()) for n, file in enumerate(modules)]
    archive = bytearray()
    for inode, (name, mode, data) in enumerate([*entries, ("TRAILER!!!", 0, b"")], 1):
        fields = (inode, mode, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(name) + 1, 0)
        archive += b"070701" + b"".join(b"%08X" % field for field in fields) + name.encode() + b"\0"
        archive += bytes(-len(archive) % 4) + data
        archive += bytes(-len(archive) % 4)
    return bytes(archive)
