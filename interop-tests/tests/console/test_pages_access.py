"""Signing in and out, roles, the keyboard, themes, and a hub that has nothing or is away."""

import pytest
from playwright.sync_api import expect

from harness.browser import HOSTILE, sign_in_link
from harness.governed import Api, ask, pending, pointed_at, shell, start
from harness.hub import AGENTS
from harness.partner import Key

LONG = "W" * 120
# The lowest contrast between any text and what lies behind it, by WCAG's formula.
CONTRAST = """() => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const light = (...layers) => {
    for (const colour of layers) { canvas.fillStyle = colour; canvas.fillRect(0, 0, 1, 1); }
    const [r, g, b] = Array.from(canvas.getImageData(0, 0, 1, 1).data, (it) => it / 255)
      .map((it) => (it <= 0.04045 ? it / 12.92 : ((it + 0.055) / 1.055) ** 2.4));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const behind = (it) => (it ? [...behind(it.parentElement), getComputedStyle(it).backgroundColor] : []);
  const hasText = (it) => [...it.childNodes].some((node) => node instanceof Text);
  const ratio = (it) => light(getComputedStyle(it).color) / light(...behind(it));
  const all = [...document.querySelectorAll("#app :not(svg *)")].filter(hasText).map(ratio);
  return Math.min(...all.map((it) => Math.max(it, 1 / it)));
}"""


@pytest.fixture(scope="module")
def busy(module_hub):
    """A hub with something on each page, and for each page its route and some words on it."""
    with Api() as api:
        hub = module_hub(pointed_at(api, shell("a", egress='{ rule = "POST API/*", ask = true }'))).start()
        partner = hub.admit("a", options=("--name", LONG, "--expires", "2d", "--quota", "5/d"))
        task = start(partner, "a", f"echo payload-{LONG}; try /no; try /{LONG} -d payload")
        [approval] = pending(hub, task)
        box = hub.cli("sandbox", "spawn", "a").stdout.strip()
        hub.cli("sandbox", "checkpoint", box)
        yield (
            hub,
            {
                "overview": "Fullest partner limit",
                "tasks": LONG,
                f"tasks/{task['id']}": "Approval requested",
                f"tasks/{task['id']}/graph": "Credential verified",
                f"tasks/{task['id']}/effects": "No writes",
                "approvals": LONG,
                f"approvals/{approval['id']}": "What the hub knows",
                "partners": "Expires soon",
                f"partners/{partner.did}": "1 of 5",
                "agents": "Runs the message.",
                "agents/a": "The signed card",
                "sandboxes": box[:8],
                f"sandboxes/{box}": "Roll back",
                "log": "Every decision",
            },
        )


def tour(console, pages):
    for route, words in pages.items():
        console.visit(route)
        expect(console.main).to_contain_text(words)
        expect(console.main.get_by_text("Loading…")).to_have_count(0)
        yield route


def test_a_link_works_once_and_leaves_no_trace_in_the_address(hub, open_console):
    link = sign_in_link(hub)
    console = open_console(hub, link=link)
    assert console.page.url == f"{console.url}/"
    console.page.reload()
    expect(console.nav).to_be_visible()
    console.page.get_by_role("button", name="Sign out").click()
    expect(console.main).to_contain_text("You have signed out")
    assert console.page.evaluate("localStorage.length") == 0

    console.page.goto(link)
    expect(console.main.get_by_role("alert")).to_contain_text("This link no longer works")
    console.page.goto(sign_in_link(hub, "viewer", "victor"))
    expect(console.page.get_by_role("banner")).to_contain_text("victor")
    assert "code" not in console.page.url

    hub.cli("console", "sign-out", "victor")
    expect(console.main).to_contain_text("Your session has ended")


def test_a_failed_single_sign_on_is_told_in_fixed_words(new_hub, open_console, api):
    oidc = f'[operators.oidc]\nissuer = "{api.url}"\nclient_id = "console"\nroles.admin = ["ops"]\n'
    own = 'operators.listen = "127.0.0.1:0"\n'
    hub = new_hub(f'allow_private = ["{api.address}"]\n{own}{oidc}{AGENTS}').start()
    console = open_console(hub, link=f"{sign_in_link(hub).split('#')[0]}#error=call+555{HOSTILE}")
    expect(console.main.get_by_role("alert")).to_have_text("The sign-in failedTry again.")
    console.button("Continue with single sign-on").click()
    expect(console.main.get_by_role("alert")).to_contain_text("could not reach your identity provider")


@pytest.mark.parametrize("role", ["viewer", "auditor", "approver"])
def test_a_role_sees_only_its_share_and_asks_for_no_more(busy, open_console, role):
    hub, pages = busy
    console = open_console(hub, role, role)
    expect(console.nav.get_by_role("link", name="Log")).to_have_count(int(role == "auditor"))
    for route in tour(console, pages):
        if role != "approver":
            assert "payload-" not in console.main.inner_text()
        if route.startswith("approvals/"):
            expect(console.button("Approve")).to_have_count(int(role == "approver"))
            expect(console.main.get_by_role("group", name="Body")).to_have_count(int(role == "approver"))
        for name in "Admit a partner", "Revoke partner", "Spawn a sandbox", "Kill":
            for button in console.button(name).all():
                expect(button).to_be_disabled()
                button.click(force=True)
                expect(console.page.locator("#toasts")).to_have_text("This needs the role admin.")
    theirs = [it for it in hub.log(kind="operator") if it.get("operator", {}).get("name") == role]
    assert [it.get("verdict") for it in theirs] == [None, None] * (role == "approver"), "one for each reading"


@pytest.mark.parametrize(("scheme", "width"), [("light", 1360), ("dark", 360)])
def test_every_page_is_legible_and_fits(busy, open_console, scheme, width):
    hub, pages = busy
    console = open_console(hub, color_scheme=scheme, viewport={"width": width, "height": 800})
    for route in tour(console, pages):
        assert console.page.evaluate(CONTRAST) >= 4.5, route
        assert console.fits(), route


def test_the_theme_follows_the_system_until_it_is_switched(hub, open_console):
    page = open_console(hub, color_scheme="dark").page
    body, dark, light = page.locator("body"), "rgb(14, 17, 22)", "rgb(247, 248, 250)"
    expect(body).to_have_css("background-color", dark)
    page.get_by_role("button", name="Switch between light and dark").click()
    page.reload()
    expect(body).to_have_css("background-color", light)
    page.get_by_role("button", name="Switch between light and dark").click()
    expect(body).to_have_css("background-color", dark)
    page.emulate_media(color_scheme="light")
    expect(body).to_have_css("background-color", light)


def test_a_partner_is_admitted_and_revoked_by_keyboard_alone(hub, open_console):
    console, did = open_console(hub), Key().did
    keyboard, main, dialog = console.page.keyboard, console.main, console.dialog

    def reach(target):
        expect(target).to_be_visible()
        for _ in range(40):
            if target.evaluate("(it) => it === document.activeElement"):
                return expect(target).to_have_css("outline-style", "solid")
            keyboard.press("Tab")
        pytest.fail("Tab does not lead there")

    def use(target, key="Enter"):
        reach(target)
        keyboard.press(key)

    use(console.page.get_by_role("link", name="Skip to content"))
    expect(main).to_be_focused()
    keyboard.press("Shift+Tab")
    use(console.nav.get_by_role("link", name="Partners"))
    expect(main.get_by_role("heading", name="Partners", level=1)).to_be_focused()
    use(console.button("Admit a partner"))
    expect(dialog.get_by_label("DID")).to_be_focused()
    keyboard.type(did)
    keyboard.press("Tab")
    keyboard.type("Keys")
    use(dialog.get_by_label("echo"), "Space")
    keyboard.press("Enter")
    use(dialog.get_by_role("button", name="Done"))
    expect(console.button("Admit a partner")).to_be_focused()

    theirs = main.get_by_role("link", name="Keys")
    reach(theirs)
    hub.admit("echo", options=("--name", "Above", "--expires", "1d"))
    expect(console.row("Above")).to_be_visible()
    expect(theirs).to_be_focused()
    keyboard.press("Enter")
    use(console.button("Revoke partner"))
    expect(dialog.get_by_role("button", name="Cancel")).to_be_focused()
    keyboard.press("Escape")
    use(console.button("Revoke partner"))
    use(dialog.get_by_role("button", name="Revoke"))
    expect(main.get_by_role("alert")).to_contain_text("Revoked")
    assert [it["did"] for it in ask(hub, "partner", "list") if it["revoked"]] == [did]


def test_an_empty_hub_says_what_to_do_and_a_missing_one_says_so(new_hub, open_console):
    hub = new_hub("").start()
    console = open_console(hub)
    pages = {
        "overview": "This hub passes no GPU through",
        "agents": "No agents yet",
        "partners": "lazaret partner admit",
        "approvals": "Nothing waits for you",
        "sandboxes": "lazaret sandbox spawn",
        "log?kind=egress": "No entry matches",
        "log?before=x": "must be a number",
        "tasks?partner=nobody": "unknown_partner",
        **{f"{it}/%3Cb%3E%": "Not found" for it in ("tasks", "approvals", "agents", "sandboxes")},
        "tasks/..": "Not found",
        "constructor": "no such page",
        "tasks": "lazaret run",
    }
    list(tour(console, pages))
    hub.stop()
    expect(console.main).to_contain_text("This may be out of date")
    console.section("Agents")
    expect(console.main.get_by_role("alert")).to_contain_text("The hub does not answer")
    expect(console.button("Try again")).to_be_visible()


def test_polling_pauses_in_a_hidden_tab_and_stops_on_leaving(hub, open_console):
    console = open_console(hub)
    page = console.page
    page.clock.install()
    page.reload()
    # Counted in the page, where a request is seen in the very turn in which it is made.
    page.evaluate("""() => {
      const real = fetch;
      window.polls = 0;
      window.fetch = (url, options) => (polls += url.startsWith("/v1/sandboxes"), real(url, options));
    }""")
    hide = """(value) => {
      Object.defineProperty(document, "hidden", { value, configurable: true });
      document.dispatchEvent(new Event("visibilitychange"));
      return polls;
    }"""
    console.section("Sandboxes")
    expect(console.main).to_contain_text("No sandbox is in use")
    before = page.evaluate(hide, True)
    page.clock.run_for(60_000)
    assert page.evaluate("polls") == before
    with page.expect_response("**/v1/sandboxes"):
        page.evaluate(hide, False)
    console.section("Agents")
    before = page.evaluate("polls")
    page.clock.run_for(60_000)
    assert page.evaluate("polls") == before
