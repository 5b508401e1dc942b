"""The backup file's format: two lines of text, then an age stream of a zstd-compressed tar.

    fumehood-backup 1
    {"key": ...}

age's passphrase mode cannot stream in this library. So with a passphrase the stream goes to a fresh identity, and `key`
is that identity, encrypted with the passphrase, in base64. With recipients it is null.
"""

import base64
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

import pyrage
import zstandard

from appliance.errors import Invalid

FORMAT = 1
_LONGEST_LINE = 4096
DAMAGED = "the backup is damaged or incomplete"


@dataclass(frozen=True)
class Lock:
    """The keys or the passphrase that can open a backup."""

    recipients: Sequence[Any]
    wrapped_key: str | None = None

    @classmethod
    def with_passphrase(cls, passphrase: str) -> "Lock":
        identity = pyrage.x25519.Identity.generate()
        wrapped = pyrage.passphrase.encrypt(f"{identity}\n".encode(), passphrase)
        return cls([identity.to_public()], base64.b64encode(wrapped).decode())

    @classmethod
    def to_recipients(cls, texts: Sequence[str]) -> "Lock":
        return cls([_recipient(text.strip()) for text in texts])


def _recipient(text: str) -> Any:
    try:
        return (pyrage.ssh if text.startswith("ssh-") else pyrage.x25519).Recipient.from_str(text)
    except pyrage.RecipientError:
        # Not quoted: it may be the private key, given by mistake.
        raise Invalid("a recipient is a public key that begins with age1, ssh-ed25519 or ssh-rsa") from None


def identities(text: str) -> list[Any]:
    """Return the private keys in an age identity file, or an SSH private key."""
    try:
        if "PRIVATE KEY-----" in text:
            return [pyrage.ssh.Identity.from_buffer(text.encode())]
        found = [pyrage.x25519.Identity.from_str(key) for key in re.findall(r"^AGE-SECRET-KEY-\S+", text, re.MULTILINE)]
    except pyrage.IdentityError as error:
        raise Invalid(f"the identity cannot be used: {error}") from None
    if not found:
        raise Invalid("the identity file has no AGE-SECRET-KEY line and no SSH private key")
    return found


def write(file: IO[bytes], lock: Lock, fill: Callable[[IO[bytes]], None]) -> None:
    """Encrypt to `file` what `fill` writes."""
    file.write(f"fumehood-backup {FORMAT}\n{json.dumps({'key': lock.wrapped_key})}\n".encode())

    def compress(pipe: IO[bytes]) -> None:
        with zstandard.ZstdCompressor().stream_writer(pipe) as plain:
            fill(plain)

    with _produced_by(compress) as packed:
        try:
            pyrage.encrypt_io(packed, file, list(lock.recipients))
        except pyrage.EncryptError as error:
            raise Invalid(f"cannot write the backup: {error}") from None


def read_header(file: IO[bytes]) -> bytes | None:
    """Move past the header, and return the wrapped key if the backup has a passphrase."""
    first = re.fullmatch(rb"fumehood-backup (\d{1,9})\n", file.readline(_LONGEST_LINE))
    if not first:
        raise Invalid("this is not a Fumehood backup, or its start is damaged")
    if int(first[1]) != FORMAT:
        raise Invalid(f"the backup has format {int(first[1])}, and this Fumehood reads {FORMAT}; use a newer Fumehood")
    try:
        key = json.loads(file.readline(_LONGEST_LINE))["key"]
        return None if key is None else base64.b64decode(key, validate=True)
    except (ValueError, KeyError, TypeError):
        raise Invalid(DAMAGED) from None


def unwrap(wrapped_key: bytes, passphrase: str) -> list[Any]:
    try:
        return identities(pyrage.passphrase.decrypt(wrapped_key, passphrase).decode())
    except pyrage.DecryptError:
        raise Invalid("the passphrase is wrong, or the backup's start is damaged") from None


@contextmanager
def opened(file: IO[bytes], keys: Sequence[Any]) -> Iterator[IO[bytes]]:
    """Yield the tar that follows the header. It is known to be whole only if the block ends without an error."""

    def decrypt(pipe: IO[bytes]) -> None:
        try:
            pyrage.decrypt_io(file, pipe, list(keys))
        except (pyrage.DecryptError, OSError) as error:
            if "No matching keys" in str(error):
                raise Invalid("the backup was not encrypted to this identity, or its start is damaged") from None
            raise Invalid(f"{DAMAGED} ({error})") from None

    with _produced_by(decrypt) as packed:
        yield zstandard.ZstdDecompressor().stream_reader(packed, closefd=False)
        while packed.read(1 << 20):
            pass


@contextmanager
def _produced_by(produce: Callable[[IO[bytes]], None]) -> Iterator[IO[bytes]]:
    """Yield a file that reads what `produce` writes. The error of whichever side fails first is raised."""
    reading, writing = os.pipe()

    def run() -> None:
        with open(writing, "wb") as pipe:
            produce(pipe)

    with ThreadPoolExecutor(1) as pool, open(reading, "rb") as pipe:
        producer = pool.submit(run)
        try:
            yield pipe
        except Exception:
            if not pipe.read(1):  # The producer has ended, perhaps early, which would explain the reader's error.
                producer.result()
            raise
    producer.result()
