"""An operator at the console, in headless Chromium."""

import contextlib
import json
import shutil
from collections.abc import Iterator
from typing import Any

from playwright.sync_api import Browser, ConsoleMessage, Dialog, Locator, expect, sync_playwright

from harness.hub import Hub

CHROMIUM = shutil.which("chromium")
FLAGS = (
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
)
PATIENCE_MS = 30_000
# Taken as markup anywhere, it leaves an element that `Console.check` finds.
HOSTILE = "\"'></textarea><img src=x onerror=alert(1) data-injected><script>alert(2)</script>"
WATCH = "addEventListener('securitypolicyviolation', (it) => console.error(`CSP: ${it.violatedDirective}`))"
FOREIGN = "[data-injected], body script, iframe, [onerror], [style], a:not([href^='#/'])"


@contextlib.contextmanager
def chromium() -> Iterator[Browser]:
    expect.set_options(timeout=PATIENCE_MS)
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS) as browser,
    ):
        yield browser


def sign_in_link(hub: Hub, role: str = "admin", name: str = "on-call") -> str:
    return str(json.loads(hub.cli("--json", "console", "--role", role, "--name", name).stdout)["link"])


class Console:
    """One browser's page. It notes whatever a page under attack, or a broken one, would do."""

    def __init__(self, browser: Browser, link: str, **options: Any) -> None:
        self.url = link.split("/#")[0]
        self.problems: list[str] = []
        self.requests: list[str] = []
        self.context = browser.new_context(**{"viewport": {"width": 1360, "height": 900}, **options})
        self.context.set_default_timeout(PATIENCE_MS)
        self.context.add_init_script(WATCH)
        self.page = self.context.new_page()
        self.page.on("pageerror", lambda error: self.problems.append(str(error)))
        self.page.on("console", self.on_message)
        self.page.on("dialog", self.on_dialog)
        self.page.on("request", lambda request: self.requests.append(request.url))
        self.main, self.dialog = self.page.get_by_role("main"), self.page.get_by_role("dialog")
        self.nav = self.page.get_by_role("navigation", name="Sections")
        self.page.goto(link)
        expect(self.main).to_be_visible()

    def on_message(self, message: ConsoleMessage) -> None:
        # Chromium reports each refusal from the hub too.
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            self.problems.append(message.text)

    def on_dialog(self, dialog: Dialog) -> None:
        self.problems.append(f"a dialog: {dialog.message}")
        dialog.dismiss()

    def visit(self, route: str) -> None:
        self.check()
        self.page.goto(f"{self.url}/#/{route}")

    def section(self, name: str) -> None:
        self.check()
        self.nav.get_by_role("link", name=name).click()
        expect(self.page.get_by_role("heading", level=1)).to_have_text(name)

    def card(self, title: str) -> Locator:
        return self.main.get_by_role("region", name=title, exact=True)

    def button(self, name: str) -> Locator:
        return self.main.get_by_role("button", name=name, exact=True)

    def row(self, text: str) -> Locator:
        return self.main.get_by_role("row").filter(has_text=text)

    def confirm(self, verb: str) -> None:
        self.check()
        self.dialog.get_by_role("button", name=verb, exact=True).click()

    def fits(self) -> bool:
        return bool(self.page.evaluate("document.documentElement.scrollWidth <= innerWidth"))

    def check(self) -> None:
        assert self.page.locator(FOREIGN).count() == 0
        assert self.problems == []
        assert [url for url in self.requests if not url.startswith(self.url)] == []
