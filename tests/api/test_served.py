"""The API as gunicorn serves it. Only the web process runs, so nothing that is configured here reaches a network."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from appliance.sandboxes.models import Image
from tests.api.served import web_process

pytestmark = [pytest.mark.slow, pytest.mark.django_db(transaction=True)]

REPOSITORY = Path(__file__).parents[2]
# With no gateway to sign it, an export waits for ten seconds.
QUICK = "--phases fuzzing --max-examples 2 --exclude-path /api/v1/events/export/"


@pytest.fixture
def url():
    with web_process() as address:
        yield address


def test_schemathesis_finds_nothing(url, admin, agent, tmp_path):
    """Set SCHEMATHESIS_OPTIONS for a longer run, such as `--phases coverage,fuzzing,stateful --max-examples 50`."""
    Image.objects.create(name="base", digest=f"sha256:{'0' * 64}", size=1)
    options = os.environ.get("SCHEMATHESIS_OPTIONS", QUICK).split()
    program = [Path(sys.executable).with_name("schemathesis"), "--config-file", REPOSITORY / "schemathesis.toml"]
    run = subprocess.run(
        [*program, "run", f"{url}/api/v1/openapi.json", "--seed=1", "--suppress-health-check=all", *options],
        env={**os.environ, "FUMEHOOD_TOKEN": admin.token, "SPARE_TOKEN_ID": agent.token_id},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    print(run.stdout, run.stderr)
    assert run.returncode == 0
    assert admin.still_valid()


def test_bodies_that_are_chunked_cut_short_or_too_large(url, admin):
    headers = {"Authorization": f"Bearer {admin.token}"}
    with httpx.Client(base_url=f"{url}/api/v1/", headers=headers, timeout=60, trust_env=False) as http:
        reply = http.put("profiles/a/", content=iter([b'{"allow": ', b'["a.example"]}']))
        assert reply.json()["allow"] == ["https://a.example"]

        assert "limited to 8190 bytes" in http.get("profiles/", params={"cursor": "x" * 9000}).json()["detail"]
        assert "headers of" in http.get("profiles/", headers={"Long": "x" * 9000}).json()["detail"]

        def raw(framing, body):
            with socket.create_connection(("127.0.0.1", httpx.URL(url).port), timeout=60) as connection:
                head = "POST /api/v1/site/apply/ HTTP/1.1\r\nHost: localhost\r\n"
                connection.sendall(f"{head}Authorization: Bearer {admin.token}\r\n{framing}\r\n\r\n{body}".encode())
                connection.shutdown(socket.SHUT_WR)
                return connection.makefile("rb").read().decode()

        # What arrives is a valid file, which would empty the profile.
        assert "broke off" in raw("Content-Length: 99", "profiles: {a: }")
        assert "broke off" in raw("Transfer-Encoding: chunked", "f\r\nprofiles: {a: }\r\n")
        assert "broke off" in raw("Transfer-Encoding: chunked", "f\r\nprofiles: {a: }\r\nzz\r\n")
        assert "limited to 4 MiB" in raw(f"Content-Length: {2**40}", "")
        assert http.get("profiles/a/").json() == reply.json()


@pytest.mark.browser
def test_the_reference_is_complete_without_any_other_origin(url, admin):
    complaints = []

    def only_ours(route):
        if route.request.url.startswith(f"{url}/"):
            route.continue_()
        else:
            complaints.append(route.request.url)
            route.abort()

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path="/usr/bin/chromium").new_page()
        page.set_default_timeout(60_000)
        page.route("**/*", only_ours)
        page.on("console", lambda message: message.type == "error" and complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(str(error)))
        assert "unsafe" not in page.goto(f"{url}/api/v1/docs/").headers["content-security-policy"]

        page.get_by_role("button", name="Authorize", exact=True).click()
        page.locator(".auth-container input").fill(admin.token)
        page.get_by_role("button", name="Apply credentials").click()
        page.get_by_role("button", name="Close", exact=True).last.click()
        page.get_by_role("link", name="me", exact=True).click()
        page.get_by_text("Say who you are").click()
        page.get_by_role("button", name="Try it out").click()
        page.get_by_role("button", name="Execute").click()
        expect(page.locator(".live-responses-table")).to_contain_text(admin.token_id, timeout=60_000)
    assert complaints == []
