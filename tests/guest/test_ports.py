"""The agent's pipe to a port of the guest."""

import os
import threading
from pathlib import Path

import pytest

from appliance.errors import Invalid
from appliance.machines.guest import NothingListens
from tests.guest.shell import finish, start
from tests.machines.launchers import eventually


def connect(guest, port):
    def attempt():
        try:
            return guest.open_port(port)
        except NothingListens:
            return None

    connection = eventually(attempt, 30)
    connection.settimeout(30)
    return connection


def test_bytes_pass_both_ways_and_the_server_sees_the_host_hang_up(guest, hosted):
    server, data = start(guest, "nc -l -p 7001 -e cat"), os.urandom(3 << 20)
    with connect(guest, 7001) as pipe, pipe.makefile("rb") as reader:
        threading.Thread(target=pipe.sendall, args=(data,)).start()
        assert reader.read(len(data)) == data
    assert finish(guest, server).exit.code == 0
    eventually(lambda: " 01 " not in Path(f"/proc/{hosted.pid}/net/tcp").read_text())


def test_a_server_may_speak_first_and_its_close_ends_the_pipe(guest):
    start(guest, "nc -l -p 7002 -e echo hello")
    with connect(guest, 7002) as pipe, pipe.makefile("rb") as reader:
        assert reader.read() == b"hello\n"


def test_a_port_without_a_server_is_named(guest):
    with pytest.raises(NothingListens, match="nothing listens on port 7003"):
        guest.open_port(7003)
    with pytest.raises(Invalid, match="1 to 65535"):
        guest.open_port(70000)
