"""The E2B SDK, unmodified, against a real appliance."""

import asyncio
import hashlib
import io
import os
import select
import socket
import threading
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import e2b
import httpx
import pytest
from e2b import AsyncSandbox, FilesystemEventType, FileType, PtySize, Sandbox, SandboxQuery, SandboxState

from tests.machines.launchers import eventually
from tests.upstreams.servers import Upstream

pytestmark = pytest.mark.slow

SH = ["/bin/sh", "-c"]  # Quicker under emulation than the SDK's login shell.


@pytest.fixture(scope="module")
def site(appliance):
    with Upstream() as upstream, pytest.MonkeyPatch.context() as patch:
        urls = {name: f"http://{name}.e2b.example:{upstream.port}/" for name in ("model", "docs", "unlisted")}
        appliance.apply(
            {
                "hosts": {f"{name}.e2b.example": "127.0.0.1" for name in urls},
                "profiles": {"e2b": {"allow": [urls["model"], urls["docs"]]}},
                "secrets": {"e2b-key": {"env": "MODEL_KEY", "send_to": [urls["model"]]}},
            }
        )
        appliance.set_secret("e2b-key", "the-real-value")
        defaults = {"profile": "e2b", "secrets": ["e2b-key"]}
        api = appliance.agent("e2b-bot", images=["base"], defaults=defaults, limits={"timeout": 3000, "vcpus": 1})
        for name, value in {"API_KEY": api.token, "API_URL": appliance.url, "SANDBOX_URL": appliance.url}.items():
            patch.setenv(f"E2B_{name}", value)
        yield SimpleNamespace(api=api, upstream=upstream, **urls)


@pytest.fixture(scope="module")
def box(site):
    with Sandbox.create(timeout=1800, envs={"GLOBAL": "g"}, metadata={"job": "a b&c=d%"}) as sandbox:
        yield sandbox


def status(sandbox, url):
    return sandbox.commands.run(f"curl -so /dev/null -w %{{http_code}} {url}", shell=SH).stdout


def test_commands(box):
    seen = []
    result = box.commands.run("echo $GLOBAL $OWN $USER $PWD; echo é >&2", envs={"OWN": "o"}, on_stdout=seen.append)
    assert (result.stdout, result.stderr, result.exit_code) == ("g o user /home/user\n", "é\n", 0)
    assert "".join(seen) == result.stdout
    assert box.commands.run("id -u; pwd", user="root", cwd="/etc", shell=SH).stdout == "0\n/etc\n"
    with pytest.raises(e2b.CommandExitException, match="not found") as failure:
        box.commands.run("no-such-program", shell=SH)
    assert failure.value.exit_code == 127
    with pytest.raises(e2b.InvalidArgumentException, match="/missing"):
        box.commands.run("true", cwd="/missing")


def test_the_login_shell_keeps_a_chosen_path(box):
    assert box.commands.run("echo $PATH", envs={"PATH": "/own:/usr/bin"}).stdout == "/own:/usr/bin\n"


def test_input_larger_than_a_message_arrives_whole(box):
    data = os.urandom(7 << 20) + b"odd"
    command = box.commands.run("md5sum", background=True, stdin=True, timeout=0, shell=SH)
    box.commands.send_stdin(command.pid, data, request_timeout=600)
    box.commands.close_stdin(command.pid)
    assert command.wait().stdout.split()[0] == hashlib.md5(data).hexdigest()


def test_odd_names_and_relative_links(box):
    names = ["odd/C:\\y", "C:\\y", 'odd/q"q', "odd/e%1Bx"]
    written = box.files.write_files([{"path": name, "data": "x"} for name in names])
    assert [one.path for one in written] == [f"/home/user/{name}" for name in names]
    assert box.files.write("odd/w%22x", "x").name == "w%22x"
    written = box.files.write_files([{"path": f"odd/{one}%22", "data": "x"} for one in "ab"], use_octet_stream=True)
    assert [one.name for one in written] == ["a%22", "b%22"]
    box.commands.run("ln -s ../odd/w%22x odd/link; ln -s link odd/twice", shell=SH)
    assert box.files.get_info("odd/twice").symlink_target == "/home/user/odd/w%22x"


def test_a_recursive_watcher_sees_all_that_happens_in_a_new_folder(box):
    box.files.make_dir("deep")
    watcher = box.files.watch_dir("deep", recursive=True)
    box.commands.run("mkdir new; sleep 1; echo 1 > new/a; echo 2 > new/b; rm new/b", cwd="deep", shell=SH)
    seen = [f"{event.type.value} {event.name}" for event in watcher.get_new_events()]
    watcher.stop()
    assert seen == ["create new", "create new/a", "write new/a", "create new/b", "write new/b", "remove new/b"]


def test_get_host_names_nothing_outside_the_site(box):
    for sandbox in (box, Sandbox.connect(box.sandbox_id)):
        assert sandbox.get_host(8000).startswith(f"8000-{box.sandbox_id}.sandbox.localhost:")


@pytest.mark.vm
def test_resume_and_fork_keep_the_timeout_and_zero_expires_at_once(site):
    with Sandbox.create(timeout=2500) as sandbox:
        sandbox.pause()
        sandbox.connect()
        (copy,) = sandbox.fork()
        for one in (sandbox, copy):
            assert one.get_info().end_at - datetime.now(UTC) > timedelta(seconds=2000)
        copy.set_timeout(0)
        eventually(lambda: site.api.get(f"sandboxes/{copy.sandbox_id}/")["ended_at"])
        sandbox.set_timeout(99.5)
        assert sandbox.get_info().end_at - datetime.now(UTC) < timedelta(seconds=101)


@pytest.mark.vm
def test_a_timeout_raises_and_kills(box):
    with pytest.raises(e2b.TimeoutException):
        box.commands.run("sleep 1000", timeout=1, shell=SH)
    eventually(lambda: not box.commands.list())


def test_background_commands_are_listed_fed_rejoined_and_killed(box):
    cat = box.commands.run("exec cat", background=True, stdin=True, timeout=0, shell=SH)
    sleeper = box.commands.run("sleep 1000", background=True, timeout=0, shell=SH)
    assert {(one.pid, one.args[-1]) for one in box.commands.list()} == {
        (cat.pid, "exec cat"),
        (sleeper.pid, "sleep 1000"),
    }
    cat.disconnect()
    again = Sandbox.connect(box.sandbox_id).commands.connect(cat.pid)
    box.commands.send_stdin(cat.pid, "one ")
    echoed = (stdout for stdout, _, _ in again)

    arrived = threading.Event()

    def typed():
        yield "two "
        assert arrived.wait(60), "input was held back until its stream ended"
        yield b"three"

    typist = threading.Thread(target=box.commands.stream_input, args=(cat.pid, typed()))
    typist.start()
    next(text for text in echoed if "two" in text)
    arrived.set()
    typist.join()
    box.commands.close_stdin(cat.pid)
    assert again.wait().stdout == "one two three"
    assert sleeper.kill()
    with pytest.raises(e2b.CommandExitException, match="137"):
        sleeper.wait()
    assert not sleeper.kill()
    with pytest.raises(e2b.NotFoundException):
        box.commands.connect(999_999)


@pytest.mark.vm
def test_a_terminal(box):
    terminal, screen = box.pty.create(PtySize(rows=24, cols=80)), []
    box.pty.resize(terminal.pid, PtySize(rows=50, cols=132))
    box.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    assert terminal.wait(on_pty=screen.append).exit_code == 0
    assert b"50 132" in b"".join(screen)


def test_files_in_every_form(box):
    data = os.urandom(1_500_000)
    assert box.files.write("a/text.txt", "héllo").path == "/home/user/a/text.txt"
    assert box.files.read("a/text.txt") == "héllo"
    for content, options in [
        (data, {}),
        (io.BytesIO(data), {}),
        (io.BytesIO(data), {"use_octet_stream": False}),
        (iter([data[:5], data[5:]]), {"gzip": True}),
    ]:
        box.files.remove("a/data")
        box.files.write("a/data", content, **options)
        assert b"".join(box.files.read("a/data", format="stream")) == data
    names = ["/srv/deep/er/one", 'a/"tw\\o";\né', "a/empty"]
    box.files.write_files([{"path": name, "data": name.removesuffix("a/empty")} for name in names], user="user")
    assert [box.files.read(name) for name in names] == [*names[:2], ""]
    assert box.files.write("mine", "x", user="root").path == "/root/mine"


def test_folders(box):
    assert box.files.make_dir("tree/a") and not box.files.make_dir("tree/a")
    box.files.write("tree/a/file", "12345")
    box.commands.run("ln -s a tree/link", shell=SH)
    info = box.files.rename("tree/a/file", "tree/a/moved")
    assert (info.name, info.type, info.size, info.permissions, info.owner) == (
        "moved",
        FileType.FILE,
        5,
        "-rw-r--r--",
        "user",
    )
    assert abs(box.files.get_info("tree/a/moved").modified_time - datetime.now(UTC)) < timedelta(minutes=5)
    listed = [(entry.name, entry.type) for entry in box.files.list("tree", depth=2)]
    assert listed == [("a", FileType.DIR), ("moved", FileType.FILE), ("link", FileType.SYMLINK)]
    box.files.remove("tree")
    assert not box.files.exists("tree")
    for call in (box.files.read, box.files.list, box.files.get_info, box.files.watch_dir):
        with pytest.raises(e2b.FileNotFoundException, match="tree"):
            call("tree")
    with pytest.raises(e2b.InvalidArgumentException, match="folder"):
        box.files.write("/etc", bytes(8 << 20))


def test_a_watcher(box):
    box.files.make_dir("watched/sub")
    watcher = box.files.watch_dir("watched", recursive=True, include_entry=True)
    box.files.write("watched/sub/new", "xyz")
    written = next(event for event in watcher.get_new_events() if event.type == FilesystemEventType.WRITE)
    assert (written.name, written.entry.size) == ("sub/new", 3)
    watcher.stop()


def test_the_roles_defaults_give_the_profile_and_the_secret_and_all_is_recorded(site, box):
    assert [status(box, url) for url in (site.model, site.unlisted)] == ["200", "403"]
    assert site.upstream.requests[-1].headers["Authorization"] == "Bearer the-real-value"
    assert box.commands.run("echo $MODEL_KEY", shell=SH).stdout.startswith("fumehood-placeholder")
    box.files.write("audited", "x")
    box.files.read("audited")
    kinds = {event["kind"] for event in site.api.events(sandbox=box.sandbox_id)}
    assert kinds >= {"sandbox.created", "command.started", "command.ended", "file.written", "file.read"}


@pytest.mark.parametrize(
    ("options", "statuses"),
    [
        ({"allow_internet_access": False}, ["403", "403", "403"]),
        ({"network": {"deny_out": ["model.e2b.example"]}}, ["403", "200", "403"]),
        (
            {"network": {"deny_out": [e2b.ALL_TRAFFIC], "allow_out": ["model.e2b.example", "unlisted.e2b.example"]}},
            ["200", "403", "403"],
        ),
    ],
)
def test_network_options_narrow_the_profile_and_never_widen_it(site, options, statuses):
    with Sandbox.create(**options) as sandbox:
        command = f"curl -s -w '\\n%{{http_code}}\\n' {site.model} {site.docs} {site.unlisted} | grep -x '[0-9][0-9]*'"
        assert sandbox.commands.run(command, shell=SH).stdout.split() == statuses


@pytest.mark.vm
def test_list_info_timeout_pause_resume_fork_and_kill(box):
    sandbox = Sandbox.create(timeout=600, metadata={"job": "life"}, lifecycle={"on_timeout": "pause"})
    try:
        info = sandbox.get_info()
        assert (info.template_id, info.metadata, info.state, info.cpu_count) == ("base", {"job": "life"}, "running", 1)
        assert info.lifecycle["on_timeout"] == "pause"
        sandbox.set_timeout(2000)
        sandbox.connect(timeout=60)
        assert sandbox.get_info().end_at > info.end_at + timedelta(seconds=1000)

        pages = Sandbox.list(limit=1)
        assert [pages.next_items()[0].sandbox_id for _ in range(2)] == [sandbox.sandbox_id, box.sandbox_id]
        assert not pages.has_next
        (found,) = Sandbox.list(SandboxQuery(metadata={"job": "a b&c=d%"})).next_items()
        assert found.sandbox_id == box.sandbox_id

        waiter = sandbox.commands.run("read line; echo got $line", background=True, stdin=True, timeout=0, shell=SH)
        assert sandbox.pause() and not sandbox.pause() and not sandbox.is_running()
        (paused,) = Sandbox.list(SandboxQuery(state=[SandboxState.PAUSED])).next_items()
        assert paused.sandbox_id == sandbox.sandbox_id
        with pytest.raises(e2b.SandboxNotRunningException, match="paused"):
            sandbox.files.exists("/")
        sandbox.connect()
        (copy,) = sandbox.fork()
        with copy:
            for one, word in ((sandbox, "original"), (copy, "copy")):
                one.commands.send_stdin(waiter.pid, f"{word}\n")
                assert one.commands.connect(waiter.pid).wait().stdout == f"got {word}\n"
        running = sandbox.commands.run("sleep 1000", background=True, shell=SH)
    finally:
        assert sandbox.kill()
    with pytest.raises(e2b.SandboxNotRunningException):
        running.wait()
    assert not sandbox.kill() and not sandbox.is_running()
    for call in (sandbox.get_info, sandbox.connect, sandbox.pause):
        with pytest.raises(e2b.SandboxNotFoundException):
            call()


@pytest.mark.vm
def test_the_async_sdk(site):
    async def scenario():
        async with await AsyncSandbox.create() as sandbox:

            async def pieces():
                yield b"from "
                yield b"async"

            changed, screen = asyncio.Queue(), []
            watcher = await sandbox.files.watch_dir("~", changed.put_nowait)
            await sandbox.files.write("file", pieces())
            assert (await asyncio.wait_for(changed.get(), 60)).name == "file"
            await watcher.stop()
            results = await asyncio.gather(*(sandbox.commands.run(f"echo {n} $(cat file)", shell=SH) for n in range(3)))
            assert [result.stdout for result in results] == [f"{n} from async\n" for n in range(3)]
            cat = await sandbox.commands.run("cat", background=True, stdin=True, shell=SH)
            async with sandbox.commands.stream_input(cat.pid) as stdin:
                await stdin.send("from ")
                await stdin.send(b"async")
            await cat.close_stdin()
            assert (await cat.wait()).stdout == "from async"
            terminal = await sandbox.pty.create(PtySize(rows=5, cols=70), screen.append)
            await sandbox.pty.send_stdin(terminal.pid, b"stty size; exit\n")
            await terminal.wait()
            assert b"5 70" in b"".join(screen)
            assert await sandbox.pause()
            resumed = await AsyncSandbox.connect(sandbox.sandbox_id)
            assert await resumed.files.read("file") == "from async"
            assert sandbox.sandbox_id in [one.sandbox_id for one in await AsyncSandbox.list().next_items()]
        assert not await sandbox.is_running()

    asyncio.run(scenario())


def test_signed_urls_need_no_header(box):
    httpx.post(box.upload_url("signed.txt", use_signature_expiration=60), files={"file": b"signed"}).raise_for_status()
    assert httpx.get(box.download_url("signed.txt")).text == "signed"
    assert httpx.get(box.download_url("signed.txt").replace("signed.txt", ".bashrc")).status_code == 401


def test_a_key_gives_one_sandbox_whose_network_can_only_narrow(site):
    with Sandbox.create(idempotency_key="once") as sandbox:
        assert Sandbox.create(idempotency_key="once").sandbox_id == sandbox.sandbox_id
        sandbox.update_network({"allow_out": ["docs.e2b.example"]})
        eventually(lambda: [status(sandbox, url) for url in (site.docs, site.model)] == ["200", "403"])
        with pytest.raises(e2b.SandboxException, match="can only be narrowed, and this would allow model"):
            sandbox.update_network({"allow_out": ["model.e2b.example"]})


UNSUPPORTED = {
    "network.rules": lambda _: Sandbox.create(network={"rules": {"a.example": [{}]}}),
    "egress_proxy": lambda _: Sandbox.create(network={"egress_proxy": {"address": "proxy.example:1"}}),
    "allow_public_traffic": lambda _: Sandbox.create(network={"allow_public_traffic": True}),
    "volume_mounts": lambda _: Sandbox.create(volume_mounts={"/data": "volume"}),
    "paused_retention": lambda _: Sandbox.create(lifecycle={"paused_retention": 60}),
    "without memory": lambda box: box.pause(mode="filesystem"),
    "resizing": lambda box: box.connect(on_resume={"memory_mb": 1024}),
    "templates": lambda _: e2b.Template.get_tags("base"),
    "volumes": lambda _: e2b.Volume.create("volume"),
    "metadata on files": lambda box: box.files.write("x", bytes(8 << 20), metadata={"a": "b"}),
}


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_what_is_not_supported_says_so_by_name(box, name):
    with pytest.raises(Exception, match=f"Fumehood does not support .*{name}"):
        UNSUPPORTED[name](box)


@pytest.mark.parametrize("option", ["X-Metadata-A: b", "Content-Encoding: br"])
def test_an_upload_is_read_to_its_end_before_its_option_is_refused(box, option):
    """Now and then the SDK loses an answer that comes while it is still sending."""
    url = httpx.URL(box.upload_url("x", use_signature_expiration=60))
    head = f"POST {url.raw_path.decode()} HTTP/1.1\r\nHost: {url.netloc.decode()}\r\nContent-Length: 2\r\n{option}"
    with socket.create_connection((url.host, url.port), 60) as sock:
        sock.sendall(f"{head}\r\n\r\n1".encode())
        assert select.select([sock], [], [], 1)[0] == []
        sock.sendall(b"2")
        assert sock.recv(12) == b"HTTP/1.1 501"


def test_an_unknown_option_is_refused_and_not_dropped(appliance, site):
    headers = {"X-API-Key": site.api.token}
    for body in ({"templateID": "base", "readOnly": True}, {"templateID": "base", "network": {"readOnly": True}}):
        reply = httpx.post(f"{appliance.url}/v2/sandboxes", json=body, headers=headers)
        assert reply.status_code == 400 and "readOnly" in reply.json()["message"]


def test_older_sdks_and_wildcard_host_names_are_served(appliance, site, box):
    headers = {"X-API-Key": site.api.token.replace("fh_", "e2b_"), "Host": "api.sandboxes.example"}
    opened = httpx.post(f"{appliance.url}/sandboxes/{box.sandbox_id}/connect", json={"timeout": 60}, headers=headers)
    headers = {"X-Access-Token": opened.json()["envdAccessToken"], "Host": f"49983-{box.sandbox_id}.sandboxes.example"}
    assert httpx.get(f"{appliance.url}/health", headers=headers).status_code == 204
    assert httpx.get(f"{appliance.url}/health", headers=headers | {"E2b-Sandbox-Port": "3000"}).status_code == 501


def test_the_role_bounds_the_sdk_too(appliance, box):
    for call, bound in [
        (lambda: Sandbox.create(cpu_count=2), "vcpus"),
        (lambda: Sandbox.create("other-image"), "other-image"),
        (lambda: box.set_timeout(4000), "timeout"),
        (lambda: box.connect(timeout=4000), "timeout"),
        (lambda: Sandbox.create(api_key=appliance.agent("e2b-idle", permissions=[]).token), "sandboxes.create"),
    ]:
        with pytest.raises(e2b.SandboxException, match=f"403.*{bound}"):
            call()
    assert appliance.admin.events(agent="e2b-idle", kind="access.refused")
    with pytest.raises(e2b.AuthenticationException):
        Sandbox.create(api_key="fh_" + "0" * 64)


def test_nobody_else_gets_into_a_sandbox(appliance, box):
    stranger, id = appliance.agent("e2b-stranger").token, box.sandbox_id
    assert not Sandbox.kill(id, api_key=stranger)
    for call in (Sandbox.connect, Sandbox.get_info, Sandbox.pause):
        with pytest.raises(e2b.SandboxNotFoundException):
            call(id, api_key=stranger)
    with pytest.raises(e2b.SandboxException, match="only its owner"):
        Sandbox.connect(id, api_key=appliance.admin.token)
    for key in (stranger, appliance.admin.token):
        assert not Sandbox.list(SandboxQuery(metadata={"job": "a b&c=d%"}), api_key=key).next_items()

    def health(access_token):
        headers = {"E2b-Sandbox-Id": id, "X-Access-Token": access_token}
        return httpx.get(f"{appliance.url}/health", headers=headers).status_code

    with Sandbox.create() as sibling:
        own = box._envd_access_token
        others = [sibling._envd_access_token, own.partition(".")[0] + ".forged", ""]
        assert [health(token) for token in (own, *others)] == [204, 401, 401, 401]


def test_a_revoked_token_ends_its_streams_and_its_access_tokens(appliance, box):
    token = appliance.admin.post("tokens/", {"account": "e2b-bot"})
    same = Sandbox.connect(box.sandbox_id, api_key=token["token"])
    running = same.commands.run("sleep 1000", background=True, shell=SH)
    appliance.admin.post(f"tokens/{token['id']}/revoke/", {})
    for call in (running.wait, lambda: same.files.read("/etc/passwd"), same.commands.list, same.get_info):
        with pytest.raises(e2b.AuthenticationException):
            call()
    assert box.commands.kill(running.pid)


def test_rate_limits_and_suspension_hold_inside_a_sandbox(appliance, site):
    key = appliance.agent("e2b-hasty").token
    sandbox = Sandbox.create(api_key=key)
    appliance.agent("e2b-hasty", limits={"requests_per_minute": 2})
    with pytest.raises(e2b.RateLimitException, match="requests_per_minute"):
        for _ in range(20):
            sandbox.commands.list()
    other = Sandbox.connect(sandbox.sandbox_id, api_key=appliance.agent("e2b-hasty", limits={}).token)
    appliance.admin.post("agents/e2b-hasty/suspend/", {})
    for call in (lambda: other.commands.run("true"), lambda: other.files.read("/etc/passwd"), other.connect):
        with pytest.raises(e2b.SandboxException, match="suspended"):
            call()
