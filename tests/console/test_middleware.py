"""Which requests pass the browser's middleware, which host names are answered, and the settings when installed."""

import os
import subprocess
import sys

import pytest
from django.test import Client

from tests.console.support import Console

INSTALLED = """
import django; django.setup()
from django.core.management import call_command
from django.test import Client
call_command("check", "--deploy", "--fail-level", "WARNING")
client = Client(headers={"Host": "hood.corp.example"})
page = client.get("/console/sign-in/", headers={"X-Forwarded-Proto": "https"})
assert page.status_code == 200 and page["Strict-Transport-Security"]
cookie = page.cookies["__Host-fumehood_csrf"]
assert (cookie["secure"], cookie["path"], cookie["domain"]) == (True, "/", "")
assert client.get("/console/sign-in/").url == "https://hood.corp.example/console/sign-in/"
assert client.get("/api/v1/tasks/").status_code == 401
"""


def test_installed_it_passes_the_deployment_check_and_still_serves_the_api_on_loopback(tmp_path):
    host = {"FUMEHOOD_HTTPS": "1", "FUMEHOOD_DATA": str(tmp_path), "DJANGO_SETTINGS_MODULE": "webui.settings"}
    run = subprocess.run([sys.executable, "-c", INSTALLED], env=os.environ | host, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "no issues (0 silenced)" in run.stdout


@pytest.mark.parametrize(
    ("host", "tokens", "pages"),
    [
        ("localhost:8700", 200, 200),
        ("127.0.0.1:8700", 200, 200),
        ("[::1]:8700", 200, 200),
        ("api.hood.example", 200, 400),
        ("49983-0123456789abcdef0123.hood.example:8700", 200, 400),
        ("49999-0123456789abcdef0123.hood.example", 200, 400),
        ("sandbox.localhost:8700", 200, 400),
        ("other.example", 400, 400),
        ("localhost.other.example", 400, 400),
    ],
)
def test_without_nginx_only_local_names_and_the_sdks_are_answered(admin, host, tokens, pages):
    client = Client(headers={"Host": host, "Authorization": f"Bearer {admin.token}"})
    assert client.get("/api/v1/tasks/").status_code == tokens
    assert client.get("/console/sign-in/").status_code == pages


def test_a_session_does_not_open_the_api_nor_a_token_the_console(console, admin):
    reply = console.client.get("/api/v1/tasks/")
    assert reply.status_code == 401 and not hasattr(reply.wsgi_request, "session")
    assert not Console(headers={"Authorization": f"Bearer {admin.token}"}).is_in()


def test_pages_forbid_inline_code_framing_and_caching(console):
    for page in (console.get(""), console.get("no/such/page/"), Console().get("sign-in/")):
        policy = page["Content-Security-Policy"]
        assert "default-src 'none'; script-src 'self'; style-src 'self'" in policy and "unsafe" not in policy
        assert "frame-ancestors 'none'" in policy and "no-store" in page["Cache-Control"]


def test_addresses_that_people_type_lead_somewhere(console):
    assert console.client.get("/").url == console.client.get("/console").url == "/console/"
    assert console.get("tasks").url == "/console/tasks/"
    assert console.get("nothing/").status_code == 404


def test_a_form_too_large_to_hold_is_refused_unread(db):
    assert Console().post("sign-in/", username="x" * (9 << 20)).status_code == 413
