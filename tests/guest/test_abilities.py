"""What today's agent does beyond release 0.1.0's, and how the host gets on with an agent of that release."""

import signal
import subprocess
from ipaddress import ip_address, ip_network

import pytest

from appliance.machines.guest import Ability, Change, OldAgent
from rootfs.agent.resolver import Resolver
from tests.guest.hosted import REPOSITORY, hosted_agent
from tests.guest.shell import finish, run, sh, start
from tests.guest.test_capture import address_of
from tests.guest.test_prepare import OUR_PEM

RELEASE_1 = "0e1ef8a"
LINKS = "mkdir -p l/d; cd l; echo x > d/f; ln -s d/f file; ln -s d folder; ln -s gone broken; ln -s ../file d/twice"


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    source = tmp_path_factory.mktemp("release-1")
    archive = subprocess.check_output(["git", "archive", RELEASE_1, "rootfs"], cwd=REPOSITORY)
    subprocess.run(["tar", "-x"], input=archive, cwd=source, check=True)
    with hosted_agent(tmp_path_factory.mktemp("agent"), source=source) as hosted:
        hosted.guest.prepare("old", ca_pem=OUR_PEM.decode(), env={"A": "1"}, files={"/etc/pip.conf": "ours"})
        yield hosted.guest


def test_todays_agent_has_every_ability_and_the_old_one_none(guest, old):
    assert all(map(guest.can, Ability)) and not any(map(old.can, Ability))


def test_an_old_agent_is_driven_in_all_that_it_could_do(old):
    watcher = old.watch("~")
    command = start(old, "echo $A; cat /etc/pip.conf -", stdin=True)
    old.write_stdin(command, b" typed", close=True)
    assert finish(old, command).stdout == b"1\nours typed"
    shell = start(old, "read x; stty size", terminal=(80, 24))
    old.resize(shell, 90, 30)
    old.write_stdin(shell, b"\n")
    assert finish(old, shell).stdout.split() == [b"30", b"90"]
    assert [one.id for one in old.commands()][-2:] == [command, shell]

    old.put("a", b"content")
    assert old.changes(watcher, 5)[0] == Change("a", "create")
    old.unwatch(watcher)
    old.mkdir("b")
    old.move("a", "b/a")
    sh(old, f"tar cf b.tar b; {LINKS}")
    assert old.unpack("c", b"".join(old.get("b.tar", 1 << 20))) == 2
    old.remove("b")
    assert list(old.glob(["b", "c"])) == ["c/b/a"] and len(old.listdir("c", 2)) == 2
    assert old.stat("l/d/twice").leads_to == "/home/user/l/file"
    assert b"home/user/c/b/a" in b"".join(old.export_root(64 << 20))


@pytest.mark.parametrize(
    "call",
    [
        lambda guest: guest.offer_stdin("any", b"x", 0),
        lambda guest: guest.glob(["*"], links=True),
        lambda guest: guest.open_port(8000),
        lambda guest: guest.copy("/context", ["a"], "/a", owner="root"),
        lambda guest: guest.prepare("renamed", files={"~/.tool": ""}),
        lambda guest: guest.prepare("renamed", stand_in_range="100.64.0.0/16"),
    ],
)
def test_what_an_old_agent_lacks_is_refused_by_name(old, call):
    with pytest.raises(OldAgent, match=r"started by Fumehood 0\.1\.0, whose guest agent cannot \w+ .*a new sandbox"):
        call(old)
    assert sh(old, "hostname") == "old"


def test_an_old_agent_is_not_taken_to_deny_that_memory_ran_out(old, guest):
    assert "cannot tell whether memory ran out" in run(old, "kill -9 $$").exit.memory_note(512)
    assert run(old, "exit 1").exit.memory_note(512) == run(guest, "kill -9 $$").exit.memory_note(512) == ""


def test_an_offer_of_input_says_how_much_was_taken(guest):
    data = bytes(range(256)) * 2000
    command = start(guest, "kill -STOP $$; cat", stdin=True)
    taken = guest.offer_stdin(command, data, 0.3)
    assert 0 < taken < len(data) and guest.offer_stdin(command, data[taken:], 0) == 0
    guest.signal(command, signal.SIGCONT)
    assert guest.offer_stdin(command, data[taken:], 30) == len(data) - taken
    guest.write_stdin(command, b"", close=True)
    assert finish(guest, command).stdout == data


def test_links_are_found_as_links_and_say_where_they_lead(guest):
    sh(guest, LINKS)
    for pattern in ("l", "l/*"):
        found = {name: (one.link_target, one.leads_to) for name, one in guest.glob([pattern], links=True).items()}
        assert found == {
            "l/broken": ("gone", "/home/user/l/gone"),
            "l/d/f": ("", ""),
            "l/d/twice": ("../file", "/home/user/l/d/f"),
            "l/file": ("d/f", "/home/user/l/d/f"),
            "l/folder": ("d", "/home/user/l/d"),
        }
    assert list(guest.glob(["l/folder"], links=True)) == ["l/folder/f", "l/folder/twice"]


def test_a_watcher_that_nobody_is_asking_misses_nothing_in_a_new_folder(guest):
    guest.mkdir("w")
    watcher = guest.watch("w", recursive=True)
    sh(guest, "mkdir w/new; sleep 0.5; cd w/new; echo 1 > one; echo 2 > two; rm two; cd; mv w/new out; echo 3 > out/x")
    assert [(one.name, one.kind) for one in guest.changes(watcher, 5)] == [
        ("new", "create"),
        *(("new/one", "create"), ("new/one", "write")),
        *(("new/two", "create"), ("new/two", "write"), ("new/two", "remove")),
        ("new", "rename"),
    ]
    guest.unwatch(watcher)


def test_names_resolve_in_the_range_that_was_chosen(guest):
    guest.prepare("box", stand_in_range="100.64.0.0/16")
    assert address_of(guest, "a.example") == "100.64.1.1"
    guest.prepare("box")
    assert address_of(guest, "a.example") == "198.18.1.1"


def test_a_small_range_is_reused_and_earlier_addresses_keep_their_names():
    resolver = Resolver()
    earlier = resolver.address_of("earlier.example")
    resolver.use("100.64.4.0/22")
    addresses = {ip_address(resolver.address_of(f"{number}.example")) for number in range(2000)}
    assert len(addresses) == 3 * 254 and all(address in ip_network("100.64.4.0/22") for address in addresses)
    assert resolver.name_of(earlier) == "earlier.example"
