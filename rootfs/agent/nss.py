"""Adds trusted roots to an account's NSS database, which is the only store that Chromium reads on Linux."""

import contextlib
import functools
import hashlib
import os
import sqlite3
from collections.abc import Iterator

from .accounts import Account
from .additions import Additions, read

_FOLDERS = (".pki/nssdb", ".local/share/pki/nssdb")  # Chromium takes the first if it exists.
_OURS = b"fumehood"

# The table has a column for each PKCS #11 attribute, named by its number. NSS fails on one that is missing.
_ATTRIBUTES = [
    *((0x0, 0x3), (0x10, 0x12), (0x80, 0x8B), (0x90, 0x90), (0x100, 0x10C), (0x110, 0x111), (0x120, 0x129)),
    *((0x130, 0x134), (0x160, 0x166), (0x170, 0x170), (0x180, 0x181), (0x200, 0x202), (0x210, 0x210)),
    *((0x300, 0x302), (0x400, 0x406), (0x480, 0x482), (0x500, 0x503), (0x40000211, 0x40000212)),
    *((0x80000001, 0x80000001), (0xCE534351, 0xCE534358), (0xCE534364, 0xCE534369), (0xCE534373, 0xCE534374)),
    *((0xCE536351, 0xCE536360), (0xCE5363B4, 0xCE5363B5), (0xD5A0DB00, 0xD5A0DB00)),
]
_COLUMNS = ", ".join(f"a{number:x}" for first, last in _ATTRIBUTES for number in range(first, last + 1))
_CLASS, _TOKEN, _PRIVATE, _LABEL, _VALUE, _TYPE, _ISSUER, _SERIAL = 0x0, 0x1, 0x2, 0x3, 0x11, 0x80, 0x81, 0x82
_SUBJECT, _ID, _MODIFIABLE = 0x101, 0x102, 0x170
_SERVERS, _OTHER_PURPOSES = 0xCE536358, (0xCE536359, 0xCE53635A, 0xCE53635B)
_STEP_UP, _SHA1, _MD5 = 0xCE536360, 0xCE5363B4, 0xCE5363B5
_CERTIFICATE, _X509, _TRUST = (1).to_bytes(4), bytes(4), (0xCE534353).to_bytes(4)
_TRUSTED_ISSUER, _MUST_VERIFY = (0xCE534352).to_bytes(4), (0xCE534353).to_bytes(4)
_YES, _NO = b"\1", b"\0"


def trust(additions: Additions, account: Account, certificates: list[bytes]) -> None:
    """What the database holds already stays. One that cannot be read is left as it is."""
    folders = [os.path.join(account.home, folder) for folder in _FOLDERS]
    folder = next(filter(os.path.isdir, folders), folders[0])
    path = f"{folder}/cert9.db"
    new = [name for name in (os.path.dirname(folder), folder, path) if not os.path.lexists(name)]
    with contextlib.suppress(sqlite3.Error):
        additions.write(path, _database(read(path), *certificates))
        for name in new:
            os.chown(name, account.uid, account.gid)


def rehearse() -> None:
    """Runs SQLite once ahead of time. Its first run is most of what `trust` costs."""
    _database(None, bytes.fromhex("300c300a" + "3000" * 5))  # The outline of a certificate.
    _database.cache_clear()


@functools.lru_cache(maxsize=1)  # Most accounts have no database yet, and get the same one.
def _database(earlier: bytes | None, *certificates: bytes) -> bytes:
    with contextlib.closing(sqlite3.connect(":memory:", isolation_level=None)) as database:
        if earlier:
            database.deserialize(earlier)
        database.execute(f"CREATE TABLE IF NOT EXISTS nssPublic (id PRIMARY KEY UNIQUE ON CONFLICT ABORT, {_COLUMNS})")
        database.execute(f"DELETE FROM nssPublic WHERE a{_LABEL:x} = ?", [_OURS])
        for row in (row for der in certificates for row in _objects(der)):
            names, marks = ", ".join(f"a{number:x}" for number in row), ", ".join("?" * len(row))
            insert = f"INSERT INTO nssPublic (id, {names}) SELECT COALESCE(MAX(id), 0) + 1, {marks} FROM nssPublic"
            database.execute(insert, list(row.values()))
        return database.serialize()


def _objects(der: bytes) -> Iterator[dict[int, bytes]]:
    """The certificate, and the trust in it as an issuer for servers."""
    fields = [field for field in _members(next(_members(der))) if field[0] != 0xA0]  # Without the optional version.
    serial, _, issuer, _, subject = fields[:5]
    sha1 = hashlib.sha1(der).digest()
    both = {_TOKEN: _YES, _PRIVATE: _NO, _MODIFIABLE: _YES, _LABEL: _OURS, _ISSUER: issuer, _SERIAL: serial}
    yield both | {_CLASS: _CERTIFICATE, _TYPE: _X509, _VALUE: der, _SUBJECT: subject, _ID: sha1}
    purposes = {_SERVERS: _TRUSTED_ISSUER, **dict.fromkeys(_OTHER_PURPOSES, _MUST_VERIFY)}
    yield both | purposes | {_CLASS: _TRUST, _STEP_UP: _NO, _SHA1: sha1, _MD5: hashlib.md5(der).digest()}


def _members(sequence: bytes) -> Iterator[bytes]:
    """The elements of a DER sequence, each with its tag and length."""
    rest = sequence[_extent(sequence)[0] :]
    while rest:
        size = sum(_extent(rest))
        yield rest[:size]
        rest = rest[size:]


def _extent(element: bytes) -> tuple[int, int]:
    """The sizes of a DER element's header and of its content."""
    if element[1] < 0x80:
        return 2, element[1]
    header = 2 + (element[1] & 0x7F)
    return header, int.from_bytes(element[2:header])
