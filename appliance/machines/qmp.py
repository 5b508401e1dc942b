"""A connection to QEMU's monitor."""

import json
import socket
from typing import Any, Self

from appliance.errors import Unavailable

LONGEST_LINE = 64 * 1024


class Monitor:
    def __init__(self, connection: socket.socket, timeout: float) -> None:
        connection.settimeout(timeout)
        self._connection, self._lines = connection, connection.makefile("rb")
        self._migration = ""

    def __enter__(self) -> Self:
        try:
            self._read()  # The greeting.
            self.call("qmp_capabilities")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._lines.close()
        self._connection.close()

    def call(self, command: str, arguments: dict[str, Any] | None = None, descriptor: int | None = None) -> Any:
        request = json.dumps({"execute": command, "arguments": arguments or {}}).encode()
        if descriptor is None:
            self._connection.sendall(request)
        else:
            socket.send_fds(self._connection, [request], [descriptor])
        while "return" not in (message := self._read()):
            if "error" in message:
                raise Unavailable(f"QEMU refused {command}: {message['error'].get('desc')}")
        return message["return"]

    def migrate(self, command: str, skip_shared_memory: bool) -> socket.socket:
        """Begin `migrate` or `migrate-incoming`, and return our end of the stream."""
        wanted = {"events": True, "x-ignore-shared": skip_shared_memory}
        capabilities = [{"capability": name, "state": state} for name, state in wanted.items()]
        self.call("migrate-set-capabilities", {"capabilities": capabilities})
        # A socket rather than the file: each version of QEMU takes one, and QEMU never holds the snapshot open.
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self.call("getfd", {"fdname": "stream"}, theirs.fileno())
            self.call(command, {"uri": "fd:stream"})
            stream = ours.dup()
        stream.settimeout(self._connection.gettimeout())
        return stream

    def await_migration(self) -> None:
        while self._migration not in ("completed", "failed", "cancelled"):
            self._read()
        if self._migration != "completed":
            raise Unavailable(f"QEMU's migration {self._migration}: {self.call('query-migrate').get('error-desc')}")

    def _read(self) -> dict[str, Any]:
        line = self._lines.readline(LONGEST_LINE)
        if not line.endswith(b"\n"):
            raise ConnectionResetError("QEMU closed its monitor")
        message: dict[str, Any] = json.loads(line)
        if message.get("event") == "MIGRATION":
            self._migration = message["data"]["status"]
        return message
