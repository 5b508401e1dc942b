"""Capture, in a network namespace whose only interface is loopback."""

import socket
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from appliance.unixsockets import short_name
from rootfs.agent.resolver import OWN_ADDRESS, Resolver
from tests.guest.shell import run, sh
from tests.guest.stub_gateway import StubGateway


@pytest.fixture(scope="module")
def gateway(hosted):
    with short_name(hosted.folder / "egress") as name, socket.create_server(name, family=socket.AF_UNIX) as listener:
        yield StubGateway(listener)


def address_of(guest, name):
    return sh(guest, f"nslookup -type=a {name}").rpartition("Address: ")[2]


def talk(hosted, address, port, size=2):
    return hosted.python(f"""
import socket, threading
def send():
    try: client.sendall(b"x" * {size}); client.shutdown(socket.SHUT_WR)
    except OSError as error: errors.append(error)
errors = []
try:
    client = socket.create_connection(({address!r}, {port}), 20)
    sender = threading.Thread(target=send); sender.start()
    reply = client.makefile("rb").read(); sender.join()
    print("reset" if errors else reply.replace(b"x" * {size}, b"echo").decode())
except ConnectionError:
    print("reset")
""")


def test_a_name_reaches_the_gateway_and_bytes_and_half_closes_pass(hosted, guest, gateway):
    assert talk(hosted, address_of(guest, "API.Corp.Example"), 8443, size=5_000_000) == "hello echo bye"
    assert gateway.greetings[-1] == b"CONNECT api.corp.example:8443 HTTP/1.1\r\n\r\n"


@pytest.mark.parametrize(("address", "sent"), [("192.0.2.7", "192.0.2.7"), ("2001:db8::7", "[2001:db8::7]")])
def test_an_address_goes_as_it_is(hosted, gateway, address, sent):
    assert talk(hosted, address, 53) == "hello echo bye"
    assert gateway.greetings[-1] == f"CONNECT {sent}:53 HTTP/1.1\r\n\r\n".encode()


@pytest.mark.parametrize("name", ["refused.example", "silent.example", "aborts.example"])
def test_a_refusal_or_an_abort_is_an_error_and_not_a_clean_end(hosted, guest, gateway, name):
    assert talk(hosted, address_of(guest, name), 443) == "reset"


@pytest.mark.parametrize("address", ["192.0.2.7", "2001:db8::7"])
def test_udp_fails_at_once(hosted, address):
    family = "AF_INET6" if ":" in address else "AF_INET"
    source = f"""
from socket import *
try: socket({family}, SOCK_DGRAM).sendto(b"?", ("{address}", 53))
except OSError as error: print(error.strerror)"""
    assert hosted.python(source) == "Operation not permitted"


def test_icmp_fails_at_once(guest):
    assert b"not permitted" in run(guest, "ping -c 1 192.0.2.7", user="root").stderr


@pytest.mark.parametrize("address", ["127.0.0.1", "127.0.1.1", "::1", OWN_ADDRESS])
def test_the_guests_own_servers_are_not_captured(hosted, gateway, address):
    before = len(gateway.greetings)
    source = f"""
import socket
server = socket.create_server(("", 8080), family=socket.AF_INET6, dualstack_ipv6=True); server.settimeout(20)
socket.create_connection(("{address}", 8080)).send(b"own")
print(server.accept()[0].recv(3).decode())"""
    assert hosted.python(source) == "own"
    assert len(gateway.greetings) == before


def question(*labels, kind=1):
    name = b"".join(bytes([len(label)]) + label for label in labels)
    return struct.pack("!HHHHHH", 7, 0x100, 1, 0, 0, 0) + name + struct.pack("!BHH", 0, kind, 1)


def code_and_count(answer):
    return answer[3] & 15, answer[7]


def test_only_plain_names_get_an_address():
    resolver = Resolver()
    assert code_and_count(resolver.answer(question(b"a", b"example"))) == (0, 1)
    assert code_and_count(resolver.answer(question(b"a", b"example", kind=28))) == (0, 0)
    assert code_and_count(resolver.answer(question(b"a:1 HTTP/1.1\r\n", b"example"))) == (3, 0)
    assert resolver.answer(question(b"app", b"localhost")).endswith(bytes([127, 0, 0, 1]))


def test_when_addresses_run_out_the_least_recently_asked_name_gives_way():
    resolver = Resolver(capacity=2)
    a, b, _, c = map(resolver.address_of, "abac")
    assert (resolver.name_of(a), resolver.name_of(b), c) == ("a", "c", b)


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.integers(0, 30), st.binary(max_size=40))
def test_any_packet_gets_a_reply_to_its_id_or_none(cut, tail):
    packet = question(b"a", b"example")[:cut] + tail
    answer = Resolver().answer(packet)
    assert answer is None or answer[:2] == packet[:2]
