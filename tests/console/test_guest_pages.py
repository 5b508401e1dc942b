"""In Chromium, with the console and the sandboxes under one parent domain: links to ports (P15), and the terminal."""

import io
import tarfile

import pytest
from playwright.sync_api import expect

from tests import javascript
from tests.console.browser import Visitor, chromium
from tests.system.appliance import Appliance

pytestmark = [pytest.mark.browser, pytest.mark.slow]

PARENT = "site.localhost"
APP = """
echo '<h1></h1><script type="module" src="/main.js"></script>' > index.html
echo 'document.querySelector("h1").textContent = "first"' > main.js
node node_modules/vite/bin/vite.js --port 5173 >log 2>&1 &
until curl -s localhost:5173; do sleep 0.2; done
"""
ATTACK = """async (console) => {
    document.cookie = "__Host-fumehood_session=planted; Domain=site.localhost; Path=/; Secure";
    document.cookie = "fumehood_session=planted; Domain=site.localhost; Path=/";
    const credentials = "include";
    const read = (path) => fetch(console + path, { credentials }).then((reply) => reply.text(), () => "blocked");
    const body = new URLSearchParams({ why: "forged" });
    await fetch(console + "/console/settings/lockdown/", { method: "POST", mode: "no-cors", credentials, body });
    return [await read("/console/"), await read("/api/v1/me/"), document.cookie];
}"""
FORM = """(console) => {
    document.body.innerHTML = `<form method="post" action="${console}/console/settings/lockdown/"></form>`;
    document.forms[0].submit();
}"""


@pytest.fixture(scope="module")
def site():
    with Appliance(real_vms=False, SANDBOX_DOMAIN=f"sandboxes.{PARENT}") as appliance, chromium() as browser:
        appliance.browser, appliance.console = browser, f"http://console.{PARENT}:{appliance.port}"
        appliance.sandbox = appliance.admin.sandbox(timeout=1800)
        with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
            archive.add(javascript.installed() / "node_modules", "node_modules")
        upload = {"params": {"path": "/home/user", "tar": "true"}, "content": packed.getvalue()}
        appliance.admin.request("PUT", f"sandboxes/{appliance.sandbox}/files/", **upload)
        assert appliance.admin.execute(appliance.sandbox, APP, timeout=120)["exit_code"] == 0
        yield appliance


@pytest.fixture
def owner(site):
    with Visitor(site.browser, site.console, "admin", site.password) as visitor:
        visitor.context.unroute_all()  # It is to open the sandbox's origin too.
        yield visitor


def new_link(site, owner, signed_in=False):
    owner.open(f"sandboxes/{site.sandbox}/")
    owner.press("Ports")
    owner.fill({"Port": "5173"})
    owner.page.get_by_label("Only for people who are signed in").set_checked(signed_in)
    owner.press("Make link")
    return owner.page.locator("#link").inner_text()


def test_a_vite_page_and_its_websocket_work_through_a_link(site, owner):
    with site.browser.new_context() as stranger:
        page = stranger.new_page()
        with page.expect_console_message(lambda line: line.text == "[vite] connected."):
            page.goto(new_link(site, owner))
        expect(page.locator("h1")).to_have_text("first")

        site.admin.execute(site.sandbox, "sed -i s/first/second/ main.js")
        expect(page.locator("h1")).to_have_text("second")

        owner.press("Done")
        owner.page.get_by_role("button", name="Revoke").first.click()
        owner.sees("Revoked the link")
        assert stranger.new_page().goto(page.url).status == 403


def test_a_guests_page_cannot_use_the_console_as_its_visitor(site, owner):
    url, page = new_link(site, owner, signed_in=True), owner.context.new_page()
    with site.browser.new_context() as stranger:
        (theirs := stranger.new_page()).goto(url)
        expect(theirs.get_by_label("Username")).to_be_visible()
    page.goto(url)
    page.get_by_role("link", name="Continue").click()
    expect(page.locator("h1")).not_to_be_empty()
    assert f".sandboxes.{PARENT}" in page.url and site.admin.events(kind="port.request")[-1]["actor"] == "admin"

    assert page.evaluate(ATTACK, site.console) == ["blocked", "blocked", "fumehood_session=planted"]
    page.evaluate(FORM, site.console)
    expect(page.get_by_text("came from another site")).to_be_visible()

    assert site.admin.get("lockdown/")["on"] is False
    owner.open("")
    owner.sees("Overview")  # The planted cookie has not replaced the session.


def test_the_terminal_runs_a_shell_that_outlasts_the_page(site, owner):
    owner.open(f"sandboxes/{site.sandbox}/")
    owner.press("Terminal")
    owner.sees("user@fh-", "#terminal")
    owner.page.keyboard.type("kept=$((6 * 7)); echo '<b>'é$kept\n")
    owner.sees("<b>é42", "#terminal")

    owner.page.reload()
    owner.sees("<b>é42", "#terminal")
    owner.page.keyboard.type("exit $kept\n")

    owner.sees("The shell ended with 42", "#terminal")
    assert sum(bool(one["detail"].get("terminal")) for one in site.admin.events(kind="command.started")) == 1
