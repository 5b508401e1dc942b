import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from appliance.errors import Conflict, Invalid, NotFound
from appliance.machines.guest import MAX_OUTPUT_BYTES, DiskFull
from rootfs.agent.commands import MOST_REMEMBERED
from tests.guest.shell import await_output, finish, run, sh, start


def test_streams_and_exit_code_are_kept_apart(guest):
    output = run(guest, r"printf 'a\000\377'; echo b > /dev/stderr; exit 3")
    assert (output.stdout, output.stderr, output.exit.code) == (b"a\0\xff", b"b\n", 3)
    assert not output.truncated and not output.exit.timed_out


def test_an_image_without_accounts_gets_user_and_a_home(guest):
    assert (
        sh(guest, "echo $(id -un) $(id -u) $(id -G) $PWD $HOME; touch mine") == "user 1000 1000 /home/user /home/user"
    )
    assert run(guest, "touch /bin/mine").exit.code == 1


@pytest.mark.parametrize(
    ("user", "ids"), [("root", "0 0"), ("4242", "4242 0"), ("user:0", "1000 0"), ("7:user", "7 1000")]
)
def test_users_by_name_or_number(guest, user, ids):
    assert sh(guest, "echo $(id -u) $(id -g)", user=user) == ids


def test_arguments_and_environment_arrive_as_they_are(guest):
    awkward = "a b'\"$HOME\né"
    assert run(guest, ["printf", "%s|", awkward, ""]).stdout.decode() == f"{awkward}||"
    assert sh(guest, 'printf %s "$X$PYTHONPATH"', env={"X": awkward}) == awkward
    assert sh(guest, "echo $A$B | wc -c", env={"A": "a" * 60_000, "B": "b" * 60_000}) == "120001"


def test_a_command_inherits_no_descriptor_and_no_ignored_signal(guest):
    assert sh(guest, ["ls", "/proc/self/fd"]).split() == ["0", "1", "2", "3"]
    ignored = int(sh(guest, ["grep", "SigIgn", "/proc/self/status"]).split()[1], 16)
    # The C library keeps signals 32 and 33 from every program, and `make` passes them on ignored.
    assert [number for number in signal.valid_signals() if ignored >> (number - 1) & 1] == []


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"user": "nobody-here"}, 'no user "nobody-here"'),
        ({"user": "user:none"}, 'no group "none"'),
        ({"cwd": "/missing"}, "/missing"),
        ({"env": {"A=B": ""}}, "environment variable"),
        ({"env": {"A": "\0"}}, "NUL"),
        ({"env": {"A": "\ud800"}}, "valid text"),
        ({"terminal": (0, 0)}, "columns"),
    ],
)
def test_bad_options_are_refused_by_name(guest, options, cause):
    with pytest.raises(Invalid, match=cause):
        start(guest, "true", **options)


def test_a_working_directory_can_be_made(guest):
    assert sh(guest, "touch x; pwd", cwd="/srv/new", make_cwd=True) == "/srv/new"


@pytest.mark.parametrize(
    ("content", "mode", "code", "words"),
    [
        (None, 0, 127, b"program: command not found"),
        (b"echo hi", 0o644, 126, b"Permission denied"),
        (b"\x7fELF\0\0", 0o755, 126, b"Exec format error"),
        (b"#!/missing\n", 0o755, 127, b"interpreter"),
        (b"echo no shebang >&2", 0o755, 0, b"no shebang"),
    ],
)
def test_programs_that_cannot_run_say_why(guest, content, mode, code, words):
    folder = f"/tmp/{os.urandom(4).hex()}"
    if content:
        guest.put(f"{folder}/program", content, mode=mode)
    output = run(guest, ["program"], env={"PATH": f"/bin:{folder}"})
    assert output.exit.code == code and words in output.stderr


def test_an_id_starts_once_however_often_it_is_sent(guest):
    with ThreadPoolExecutor(8) as pool:
        started = list(pool.map(lambda _: guest.start("once", ["sh", "-c", "echo x >> count"]), range(16)))
    finish(guest, "once")
    assert guest.start("once", ["false"]).exit.code == 0
    assert len({command.pid for command in started}) == 1
    assert sh(guest, "cat count") == "x"


def test_an_unknown_command_is_not_found(guest):
    with pytest.raises(NotFound):
        guest.read("never")


def test_a_signal_is_128_and_its_number(guest):
    command = start(guest, "echo up; sleep 100")
    await_output(guest, command, b"up")
    assert guest.signal(command, signal.SIGTERM)
    assert finish(guest, command).exit.code == 143
    assert not guest.signal(command, signal.SIGTERM)


def test_a_timeout_kills_and_keeps_the_output(guest):
    output = run(guest, "trap '' TERM; echo before; sleep 100", timeout=1)
    assert (output.stdout, output.exit.code, output.exit.timed_out) == (b"before\n", 137, True)


def test_a_command_ends_while_its_child_holds_the_pipes_and_the_child_lives_on(guest):
    script = "mkfifo go done; (read x < go; seq 100000 && echo alive > done) & echo parent"
    assert sh(guest, script) == "parent"
    assert sh(guest, "echo > go; cat done") == "alive"


def test_a_child_that_floods_does_not_hold_the_end_back(guest):
    assert run(guest, "yes & exit 4", output_limit=10).exit.code == 4
    sh(guest, "killall yes || true")


def test_root_killing_everything_does_not_reach_the_agent(guest):
    run(guest, "kill -9 -1; kill -9 1; kill -INT 1", user="root")
    assert sh(guest, "echo fine") == "fine"


def test_output_is_read_by_offset_while_it_runs(guest):
    command = start(guest, "echo one; read x; echo $x", stdin=True)
    await_output(guest, command, b"one\n")
    assert guest.read(command, 4, wait=0.05).stdout == b""
    assert [found.exit for found in guest.commands() if found.id == command] == [None]
    guest.write_stdin(command, b"two\n")
    assert finish(guest, command).stdout == b"one\ntwo\n"
    assert guest.read(command, 2).stdout == b"e\ntwo\n"
    assert guest.read(command, MAX_OUTPUT_BYTES, MAX_OUTPUT_BYTES).exit.code == 0


def test_large_input_goes_through(guest):
    data = os.urandom(3 << 20)
    command = start(guest, ["cat"], stdin=True)
    guest.write_stdin(command, data, close=True)
    assert finish(guest, command).stdout == data


def test_input_needs_an_open_stdin(guest):
    assert sh(guest, ["cat"]) == ""
    command = start(guest, "sleep 100")
    with pytest.raises(Conflict, match="stdin"):
        guest.write_stdin(command, b"x")
    guest.signal(command, signal.SIGKILL)
    finish(guest, command)
    with pytest.raises(Conflict, match="ended"):
        guest.write_stdin(command, b"x")


@pytest.mark.parametrize(("size", "truncated"), [(200_000, False), (200_001, True)])
def test_one_byte_over_the_cap_truncates_and_keeps_the_start_and_the_code(guest, size, truncated):
    output = run(guest, f"seq 99999 | head -c {size}; exit 5", output_limit=200_000)
    assert output.stdout == "".join(f"{n}\n" for n in range(1, 99999)).encode()[:200_000]
    assert (output.truncated, output.exit.code) == (truncated, 5)


def test_output_is_kept_while_the_disk_is_full(guest):
    output = run(guest, "cat /dev/zero > big; head -c 3000000 /dev/zero")
    with pytest.raises(DiskFull, match="disk is full"):
        guest.put("more", bytes(1 << 20))
    guest.prepare("resumed")
    guest.remove("big")
    assert len(output.stdout) == 3_000_000 and b"No space" in output.stderr and not output.truncated


def test_a_terminal_has_a_size_job_control_and_ctrl_c(guest):
    command = start(guest, ["sh", "-i"], terminal=(100, 30))
    guest.write_stdin(command, b"stty size < /dev/tty\n")
    await_output(guest, command, b"30 100")
    guest.resize(command, 90, 20)
    guest.write_stdin(command, b"sh -c 'stty size; exec sleep 100'\n")
    seen = await_output(guest, command, b"20 90")
    guest.write_stdin(command, b"\x03")
    while not seen.endswith((b"$ ", b"6n")):
        seen += guest.read(command, len(seen), wait=5).stdout
    guest.write_stdin(command, b"exit $?\n")
    assert finish(guest, command).exit.code == 130


def test_a_long_life_leaks_nothing_and_forgets_no_id(hosted, guest):
    before = len(os.listdir(f"/proc/{hosted.pid}/fd"))
    finish(guest, guest.start("ancient", ["true"]).id)
    with guest:
        for _ in range(MOST_REMEMBERED + 5):
            assert guest.run(["true"]).exit.code == 0
    with pytest.raises(Conflict, match="already run"):
        guest.start("ancient", ["true"])
    assert len(guest.commands()) <= MOST_REMEMBERED + 1
    assert len(os.listdir(f"/proc/{hosted.pid}/fd")) < before + 10


@pytest.mark.parametrize("sent", [b"", b"\0\0", b"\xff" * 64, b"\0\0\0\2\0\0\0\0[]", b"\0\0\0\2\0\0\0\0{}"])
def test_connections_that_break_or_hang_harm_no_other(hosted, guest, sent):
    hanging = [hosted.connect() for _ in range(8)]
    for connection in hanging:
        connection.sendall(sent)
    assert sh(guest, "echo fine") == "fine"
    for connection in hanging:
        connection.close()
    guest.ping()


def test_warming_up_leaves_no_command_behind(guest):
    before = [command.id for command in guest.commands()]
    guest.warm_up()
    assert set(before) >= {command.id for command in guest.commands()}
