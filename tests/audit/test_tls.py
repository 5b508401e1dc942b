"""Forwarding to receivers that must not count as having taken the events, and to one with a home-made CA."""

import socket
import ssl
import subprocess
import threading
from contextlib import contextmanager, suppress

import pytest

from appliance.audit import chain, forwarding
from appliance.store.models import Setting
from tests.audit.test_forwarding import Rsyslog
from tests.upstreams.authority import Authority

TRIES = 8


def plain_ca(folder):
    """Make ca.pem with a plain `openssl req -x509`, and return the context of a server on loopback that it signed."""
    key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    for command in (
        f"req -x509 {key} -subj /CN=ca -keyout ca.key -out ca.pem",
        f"req {key} -subj /CN=server -addext subjectAltName=IP:127.0.0.1 -keyout server.key -out server.csr",
        "x509 -req -in server.csr -CA ca.pem -CAkey ca.key -copy_extensions copy -out server.pem",
    ):
        subprocess.run(["openssl", *command.split()], cwd=folder, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "server.pem", folder / "server.key")
    return context


@contextmanager
def receiver(handle, **setting):
    def serve():
        with suppress(OSError):
            while True:
                with server.accept()[0] as connection, suppress(OSError):
                    connection.settimeout(30)
                    handle(connection)

    with socket.create_server(("127.0.0.1", 0)) as server:
        Setting.write("siem", {"host": "127.0.0.1", "port": server.getsockname()[1], **setting})
        thread = threading.Thread(target=serve)
        thread.start()
        try:
            yield
        finally:
            server.shutdown(socket.SHUT_RDWR)
            thread.join()


def drain(connection):
    return b"".join(iter(lambda: connection.recv(65536), b""))


def assert_nothing_counts(cause, tries=1):
    chain.record("signin.ok")
    for _ in range(tries):
        assert (forwarding.forward(), forwarding.backlog()) == (0, 1)
        assert cause in forwarding.status().error


def test_a_ca_made_by_plain_openssl_is_trusted(tmp_path):
    context, received = plain_ca(tmp_path), []

    def handle(connection):
        with context.wrap_socket(connection, server_side=True) as secured:
            received.append(drain(secured))

    chain.record("signin.ok")
    with receiver(handle, ca=(tmp_path / "ca.pem").read_text()):
        assert forwarding.forward() == 1, forwarding.status()
    assert b'"kind":"signin.ok"' in received[0]


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
@pytest.mark.parametrize("lingers", [False, True])
def test_a_receiver_that_demands_a_client_certificate_has_not_received(version, lingers):
    authority = Authority()
    context = authority.context("127.0.0.1")
    context.verify_mode, context.maximum_version = ssl.CERT_REQUIRED, version

    def handle(connection):
        with suppress(ssl.SSLError):
            context.wrap_socket(connection.dup(), server_side=True)
        if lingers:
            drain(connection)

    with receiver(handle, ca=authority.pem):
        assert_nothing_counts("client certificate", TRIES)


def test_rsyslog_that_demands_a_client_certificate_has_not_received(tmp_path):
    rsyslog = Rsyslog(tmp_path, tls=True)
    configuration = tmp_path / "rsyslog.conf"
    configuration.write_text(configuration.read_text().replace('"anon"', '"x509/certvalid"'))
    rsyslog.configure()
    with rsyslog.running():
        assert_nothing_counts("client certificate", TRIES)


def test_a_receiver_that_expects_tls_has_not_received_plain_text(tmp_path):
    rsyslog = Rsyslog(tmp_path, tls=True)
    rsyslog.configure(tls=False)
    with rsyslog.running():
        assert_nothing_counts("TLS", TRIES)


@pytest.mark.parametrize("tls", [False, True])
@pytest.mark.parametrize("late", [False, True])
def test_a_server_that_answers_is_no_syslog_receiver(tls, late):
    authority = Authority()

    def handle(connection):
        if tls:
            connection = authority.context("127.0.0.1").wrap_socket(connection, server_side=True)
        with connection:
            drain(connection) if late else connection.recv(65536)
            connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    with receiver(handle, tls=tls, ca=authority.pem):
        assert_nothing_counts("answers")


def test_a_relay_that_reads_and_hangs_up_has_not_received(monkeypatch):
    monkeypatch.setattr("appliance.audit.syslog.SETTLE", 10)
    with receiver(lambda connection: connection.recv(65536), tls=False):
        assert_nothing_counts("closed the connection")
