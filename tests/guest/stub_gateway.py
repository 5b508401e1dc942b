"""Stands where the gateway would, notes each greeting, and behaves as the name that was asked for says."""

import contextlib
import threading


class StubGateway:
    def __init__(self, listener):
        self.greetings = []
        listener.setblocking(True)
        threading.Thread(target=self._accept, args=(listener,), daemon=True).start()

    def _accept(self, listener):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=(listener.accept()[0],), daemon=True).start()

    def _serve(self, connection):
        with connection, contextlib.suppress(OSError):
            greeting = b""
            while not greeting.endswith(b"\r\n\r\n") and (byte := connection.recv(1)):
                greeting += byte
            self.greetings.append(greeting)
            if b"refused" in greeting:
                connection.sendall(b"HTTP/1.1 403 Forbidden\r\n\r\n")
            elif b"aborts" in greeting:
                connection.sendall(b"HTTP/1.1 200 OK\r\n\r\npart")
                connection.recv(1, 2)  # Closing over unread bytes resets the stream.
            elif b"silent" not in greeting:
                connection.sendall(b"HTTP/1.1 200 OK\r\n\r\nhello ")
                while data := connection.recv(1 << 16):
                    connection.sendall(data)
                connection.sendall(b" bye")
