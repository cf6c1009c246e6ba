import pytest

from harness.browser import CHROMIUM, Console, chromium, sign_in_link


# Playwright keeps an event loop running in this thread, which would break other modules' tests.
@pytest.fixture(scope="module")
def browser(needs):
    needs(CHROMIUM, "chromium")
    with chromium() as running:
        yield running


@pytest.fixture
def open_console(browser):
    """Signs in to a hub's console, and fails the test if its page has misbehaved."""
    opened = []

    def make(hub, role="admin", name="on-call", link=None, **options):
        opened.append(Console(browser, link or sign_in_link(hub, role, name), **options))
        return opened[-1]

    yield make
    try:
        for console in opened:
            console.check()
    finally:
        for console in opened:
            console.context.close()
