"""Tells the gateway when a captured client has gone.

Firecracker's vsock does not pass on a half-close, so the gateway would keep each connection that its client has closed
until it had been idle for long enough. Closing at the client's FIN instead would cut off one that has only finished
sending and awaits its answer. But the client's socket is in this same kernel, which can say whether anyone holds it.
"""

import asyncio
import socket
import struct

_ORIGINAL_DESTINATION = 80
_NETLINK_SOCK_DIAG, _BY_FAMILY, _REQUEST = 4, 20, 1
_FIN_WAIT = (4, 5)
_LONGEST_PAUSE = 1.0


async def pass_on(client: socket.socket, gateway: socket.socket) -> None:
    """Call this at the end of what `client` sends. It returns once the gateway has been told all that it can be."""
    gateway.shutdown(socket.SHUT_WR)
    if gateway.family == socket.AF_VSOCK:
        pause = 0.002
        while _still_listening(client):
            await asyncio.sleep(pause := min(pause * 2, _LONGEST_PAUSE))
        gateway.shutdown(socket.SHUT_RDWR)


def _still_listening(client: socket.socket) -> bool:
    """Whether a process holds the other end of this connection, having closed only its sending half."""
    try:
        address, port = client.getpeername()[:2]
        if client.family == socket.AF_INET6:
            original = client.getsockopt(socket.IPPROTO_IPV6, _ORIGINAL_DESTINATION, 28)
            destination = original[8:24]
        else:
            original = client.getsockopt(socket.IPPROTO_IP, _ORIGINAL_DESTINATION, 16)
            destination = original[4:8]
    except OSError:
        return False
    source = socket.inet_pton(client.family, address.partition("%")[0])
    # struct inet_diag_req_v2, for exactly one socket: any state, any interface, no cookie.
    ends = struct.pack("!H2s16s16sIq", port, original[2:4], source, destination, 0, -1)
    request = struct.pack("=BBxxi", client.family, socket.IPPROTO_TCP, -1) + ends
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(struct.pack("=IHHII", 16 + len(request), _BY_FAMILY, _REQUEST, 0, 0) + request)
        reply = kernel.recv(4096)
    if struct.unpack_from("=H", reply, 4)[0] != _BY_FAMILY:  # An error: there is no such socket any more.
        return False
    state, inode = struct.unpack_from("=xB66xI", reply, 16)
    return state in _FIN_WAIT and inode != 0
