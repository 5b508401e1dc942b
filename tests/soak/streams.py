"""Speaks to the gateway as a running sandbox, on that sandbox's own socket.

An emulated guest is too slow to make load or to time a request, so the host does both in its name.
"""

import contextlib
import http.client
import socket
import sqlite3

from appliance.machines.cell import EGRESS_SOCKET
from appliance.unixsockets import short_name

FAILURES = (OSError, http.client.HTTPException)


def socket_of(appliance, sandbox):
    with contextlib.closing(sqlite3.connect(appliance.layout.database)) as connection:
        [vm_id] = connection.execute("SELECT vm_id FROM sandboxes_sandbox WHERE id = ?", [sandbox]).fetchone()
    return next((appliance.layout.vms / vm_id).rglob(EGRESS_SOCKET))


class Stream(http.client.HTTPConnection):
    """Plain HTTP to `host`. It connects again after the gateway has closed it."""

    def __init__(self, path, host, port):
        super().__init__(host, port, timeout=30)
        self.path = path

    def connect(self):
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(self.timeout)
        with short_name(self.path) as name:
            self.sock.connect(name)
        self.sock.sendall(f"CONNECT {self.host}:{self.port} HTTP/1.1\r\n\r\n".encode())
        answer = b""
        while not answer.endswith(b"\r\n\r\n"):
            if not (byte := self.sock.recv(1)):
                raise ConnectionError("the gateway closed the stream")
            answer += byte

    def get(self, path="/"):
        """`ok`, the gateway's reason for refusing, or the name of what went wrong."""
        try:
            self.request("GET", path)
            reply = self.getresponse()
            reply.read()
        except FAILURES as error:
            self.close()
            return type(error).__name__
        return "ok" if reply.status == 200 else reply.getheader("X-Fumehood-Reason", str(reply.status))
