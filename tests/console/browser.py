"""Debian's Chromium, and a visitor who notes every error that it logs and every request to another origin."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

QUIET = ("--disable-background-networking", "--disable-component-update", "--no-pings", "--disable-gpu")
PATIENCE = 60_000  # Milliseconds. A VM may have to boot on a busy host.

expect.set_options(timeout=PATIENCE)


@contextmanager
def chromium():
    program = shutil.which("chromium")
    assert program, "Debian's package chromium is not installed; run `make setup-tests`"
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program, args=QUIET) as browser:
        yield browser


class Visitor:
    """One person's browser. Leaving the `with` block asserts that there was nothing to complain of."""

    def __init__(self, browser, url, name, password, **options):
        self.url, self.complaints = url, []
        self.context = browser.new_context(**{"viewport": {"width": 1280, "height": 800}, **options})
        self.context.set_default_timeout(PATIENCE)
        self.context.route(lambda address: not address.startswith(f"{url}/"), self._stop)
        self.page = self.context.new_page()
        self.page.on("console", lambda line: line.type == "error" and self.complaints.append(line.text))
        self.page.on("pageerror", lambda error: self.complaints.append(str(error)))
        self.page.goto(url)
        expect(self.page.get_by_label("Username")).to_be_focused()
        for text, key in ((name, "Tab"), (password, "Enter")):
            self.page.keyboard.insert_text(text)
            self.page.keyboard.press(key)
        expect(self.page.get_by_role("heading", name="Overview")).to_be_visible()

    def __enter__(self):
        return self

    def __exit__(self, error, *_):
        self.context.close()
        assert error or not self.complaints, self.complaints

    def _stop(self, route):
        self.complaints.append(f"a request to another origin: {route.request.url}")
        route.abort()

    def open(self, address):
        return self.page.goto(f"{self.url}/console/{address}")

    def menu(self, name):
        self.page.get_by_role("navigation", name="Main").get_by_role("link", name=name).click()

    def press(self, name):
        """A button or a link, in the dialog if one is open."""
        place = self.page.locator("main, dialog[open]").last
        place.get_by_role("button", name=name, exact=True).or_(place.get_by_role("link", name=name, exact=True)).click()

    def ask(self, name):
        """Press what opens a dialog, and return that."""
        self.press(name)
        expect(dialog := self.page.get_by_role("dialog")).to_be_visible()
        return dialog

    def fill(self, fields):
        for label, value in fields.items():
            self.page.get_by_label(label, exact=True).fill(value)

    def sees(self, text, within="main"):
        expect(self.page.locator(within)).to_contain_text(text)

    def download(self, name):
        with self.page.expect_download() as started:
            self.press(name)
        return started.value.path().read_bytes()
