"""Answers every DNS question inside the guest, with an address that stands for the name. It asks nobody."""

import re
import socket
import struct
import threading

RESOLVER = "127.0.0.53"
OWN_ADDRESS = "198.18.0.1"
DEFAULT_RANGE = "198.18.0.0/15"  # Kept for benchmarks, so that no real host has these.
_MOST_NAMES = 511 * 254
_HEADER = struct.Struct("!HHHHHH")
_LABEL = re.compile(rb"[a-z0-9_-]{1,63}")
_A, _INTERNET = 1, 1
_MALFORMED, _NO_SUCH_NAME = 1, 3
_TTL = 60


class Resolver:
    def __init__(self, capacity: int = _MOST_NAMES) -> None:
        self._most = capacity
        self._lock = threading.Lock()
        self._range = ""
        self._addresses: dict[str, str] = {}  # The least recently asked comes first.
        self._names: dict[str, str] = {}
        self.use(DEFAULT_RANGE)

    def use(self, network: str) -> None:
        """Answers from this range from here on. An address from an earlier one still stands for its name."""
        address, _, prefix = network.partition("/")
        with self._lock:
            if network != self._range:
                self._range, self._addresses = network, {}
                # The first 256 addresses are left out, as the guest's own is among them. So are all that end in 0
                # or 255.
                self._first_block = (int.from_bytes(socket.inet_aton(address)) >> 8) + 1
                self._capacity = min(self._most, (2 ** (24 - int(prefix)) - 1) * 254)

    def name_of(self, address: str) -> str | None:
        return self._names.get(address)

    def address_of(self, name: str) -> str:
        if name == "localhost" or name.endswith(".localhost"):
            return "127.0.0.1"
        with self._lock:
            return self._stand_in(name)

    def _stand_in(self, name: str) -> str:
        if name in self._addresses:
            address = self._addresses.pop(name)
        elif len(self._addresses) < self._capacity:
            block, last = divmod(len(self._addresses), 254)
            address = socket.inet_ntoa(((self._first_block + block) << 8 | last + 1).to_bytes(4))
        else:
            address = self._addresses.pop(next(iter(self._addresses)))
        self._addresses[name], self._names[address] = address, name
        return address

    def answer(self, query: bytes) -> bytes | None:
        if len(query) < _HEADER.size or query[2] & 0x80:
            return None
        id, flags, questions, *_ = _HEADER.unpack_from(query)
        labels, at = [], _HEADER.size
        while at < len(query) and 0 < query[at] < 64:
            labels.append(query[at + 1 : at + 1 + query[at]].lower())
            at += 1 + query[at]
        reply_flags = 0x8480 | flags & 0x100  # An authoritative answer; recursion as asked, and available.
        if questions != 1 or flags & 0x7800 or at + 5 > len(query) or query[at] or at > _HEADER.size + 254:
            return _HEADER.pack(id, reply_flags | _MALFORMED, 0, 0, 0, 0)
        question = query[_HEADER.size : at + 5]
        if not labels or labels[-1] == b"arpa" or not all(_LABEL.fullmatch(label) for label in labels):
            return _HEADER.pack(id, reply_flags | _NO_SUCH_NAME, 1, 0, 0, 0) + question
        if struct.unpack_from("!HH", query, at + 1) != (_A, _INTERNET):
            return _HEADER.pack(id, reply_flags, 1, 0, 0, 0) + question
        address = socket.inet_aton(self.address_of(b".".join(labels).decode()))
        record = struct.pack("!HHHIH4s", 0xC000 | _HEADER.size, _A, _INTERNET, _TTL, 4, address)
        return _HEADER.pack(id, reply_flags, 1, 1, 0, 0) + question + record
