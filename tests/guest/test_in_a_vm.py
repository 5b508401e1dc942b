"""What only a real guest can show: its kernel's limits, clock and randomness, and the base image's own programs."""

import contextlib
import signal
import socket
import threading
import time

import pytest

from appliance.machines.guest import MAX_OUTPUT_BYTES
from tests.guest.shell import await_output, finish, run, sh, start
from tests.machines.launchers import new_id
from tests.upstreams.authority import Authority

pytestmark = pytest.mark.vm


def test_clones_differ_from_their_first_command_and_know_the_time(launcher, vm):
    other = new_id()
    script = "echo $(head -c 16 /dev/urandom | base64) $(hostname) $(cat /etc/machine-id) $(date +%s)"
    try:
        guests = [vm.guest, launcher.ready_vm(other)]
        began = time.time()
        first, second = (sh(guest, script).split() for guest in guests)
    finally:
        launcher.stop(other)
    assert all(ours != theirs for ours, theirs in zip(first[:3], second[:3], strict=True))
    assert began - 3 < int(second[3]) < time.time() + 3


def test_a_timeout_kills_what_left_the_process_group(vm):
    assert run(vm.guest, "setsid sleep 1000 & sleep 1000", timeout=2).exit.timed_out
    assert "sleep" not in sh(vm.guest, "cat /proc/[0-9]*/comm")


def test_the_agent_outlives_a_fork_bomb_and_a_memory_hog(vm):
    bomb = "1 while defined fork; syswrite STDOUT, 'full'; sleep 1000"
    command = start(vm.guest, ["perl", "-e", bomb], user="root")
    await_output(vm.guest, command, b"full")
    assert sh(vm.guest, ["echo", "room"]) == "room"
    vm.guest.signal(command, signal.SIGKILL)
    killed = finish(vm.guest, command).exit
    bystander = start(vm.guest, ["cat"], stdin=True)
    hog = run(vm.guest, ["tail", "/dev/zero"], user="root").exit
    vm.guest.write_stdin(bystander, b"", close=True)
    exits = (killed, hog, finish(vm.guest, bystander).exit)
    assert [(one.code, one.out_of_memory) for one in exits] == [(137, False), (137, True), (0, False)]


def test_variables_hold_however_a_program_is_started(vm):
    chosen = {"PATH": "/opt/my tools:/usr/bin", "NPM_CONFIG_REGISTRY": "https://m.example/", "LD_LIBRARY_PATH": "/opt"}
    vm.guest.prepare(vm.id, ca_pem=Authority().pem, env=chosen | {"ODD": 'a "b" #c'})
    for way in ("bash -lc env", "env -i HOME=$HOME bash -lc env", "sudo env", "sudo -i env", "sudo su - user -c env"):
        output = run(vm.guest, way)
        found = dict(line.split("=", 1) for line in output.stdout.decode().splitlines())
        assert found["PATH"].startswith(chosen["PATH"]) and not output.stderr, (way, output)
        assert found | chosen | {"PATH": found["PATH"], "ODD": 'a "b" #c'} == found, way
        assert found["NODE_EXTRA_CA_CERTS"].endswith("fumehood.crt"), way
    assert sh(vm.guest, "sudo sh -c 'visudo -cq && echo $HOME && command -v ldconfig'") == "/root\n/usr/sbin/ldconfig"


def test_base_has_the_usual_tools_and_lets_a_program_reserve_more_memory_than_there_is(vm):
    sh(vm.guest, "ssh -V && for tool in make patch jq rg wget; do $tool --version || exit; done")
    sh(vm.guest, ["python3", "-Sc", "import mmap; mmap.mmap(-1, 8 << 30, mmap.MAP_PRIVATE)"])


def test_output_up_to_the_cap_is_kept_when_root_has_filled_the_disk(vm):
    script = f"""
        for size in 256M 16M 1M 4K; do while fallocate -l $size /fill-$((n+=1)) 2>/dev/null; do :; done; done
        head -c 100000 /dev/zero > /more || head -c {MAX_OUTPUT_BYTES + 1} /dev/zero; exit 9"""
    output = run(vm.guest, script, user="root")
    assert (len(output.stdout), output.truncated, output.exit.code) == (MAX_OUTPUT_BYTES, True, 9)
    vm.guest.prepare("resumed")


def test_files_terminals_and_watchers_work_on_the_guests_own_python(vm):
    guest = vm.guest
    watcher = guest.watch("~", recursive=True)
    sh(guest, "mkdir a; echo x > a/é; tar czf a.tgz a; unshare --user true")
    assert guest.changes(watcher)[0].name == "a"
    assert guest.unpack("b", guest.get("a.tgz", 1 << 20)) == 2
    assert list(guest.glob(["b/**"])) == ["b/a/é"]
    assert guest.move("/etc/skel", "/dev/shm/skel").kind == "directory"
    assert guest.move("a.tgz", "/dev/shm/a.tgz").owner == "user"
    for path in ("/dev/shm/skel", "a/é", "/etc/issue", "/etc/default"):
        guest.remove(path)
    assert sh(guest, "tty; stty size", terminal=(80, 24)).split() == ["/dev/pts/0", "24", "80"]
    with guest.export_root(1 << 30) as root:
        assert b"etc/apt/" in next(root)


def _serve_https(listener, context):
    with contextlib.suppress(OSError):
        while True:
            connection = listener.accept()[0]
            with connection, contextlib.suppress(OSError):
                if connection.recv(100) == b"CONNECT site.example:443 HTTP/1.1\r\n\r\n":
                    connection.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
                    with context.wrap_socket(connection, server_side=True) as secure:
                        secure.recv(1 << 16)
                        secure.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 7\r\n\r\ntrusted")


def test_programs_trust_the_ca_once_prepared_with_no_flags(launcher, vm):
    authority = Authority()
    pem, context = authority.pem, authority.context("site.example")
    url = "https://site.example/"
    with launcher.egress(vm.id) as listener:
        listener.setblocking(True)
        threading.Thread(target=_serve_https, args=(listener, context), daemon=True).start()
        assert run(vm.guest, ["curl", url]).exit.code == 60
        vm.guest.prepare(vm.id, ca_pem=pem)
        assert sh(vm.guest, ["env", "-i", "curl", url]) == "trusted"
        python = f"import urllib.request as r; print(r.urlopen('{url}').read().decode())"
        assert sh(vm.guest, ["python3", "-c", python]) == "trusted"
        listener.shutdown(socket.SHUT_RDWR)
