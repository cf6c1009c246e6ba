"""What a browser must show on the operators' listener, and what every reply says."""

import contextlib
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from http.cookies import SimpleCookie
from pathlib import Path

import httpx
import pytest

from harness.console import CSRF, Console, fragment, new_link, on_socket, signed_in
from harness.governed import ask
from harness.hub import AGENTS, eventually, files_in
from harness.partner import HTTP, Caller, refusal
from harness.postgres import free_port
from harness.upstream import certificates

NOBODY, USED = (401, "not_signed_in"), (401, "invalid_link")
WRONG_HOST, WRONG_ORIGIN = (403, "wrong_host"), (403, "wrong_origin")
PUBLIC = "https://console.example"
TLS = 'tls = { certificate = "server.pem", key = "server.key" }'


def following(console, alice):
    """An open stream of a task that does not end by itself."""
    events = console.events(f"/v1/tasks/{alice.send('shell', 'sleep 600', wait=False)['id']}/events")
    next(events)
    return events


def breaks_off(events):
    with pytest.raises(httpx.RemoteProtocolError):
        list(events)


def cookie_of(reply):
    [(name, morsel)] = SimpleCookie(reply.headers["set-cookie"]).items()
    return name, {key: value for key, value in morsel.items() if value}


def listeners(hub):
    """The addresses on which the hub listens, as the kernel writes them."""
    process = Path(f"/proc/{hub.process.pid}")
    own = {path.resolve().name for path in (process / "fd").iterdir()}
    rows = [line.split() for line in (process / "net/tcp").read_text().splitlines()[1:]]
    return {row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own}


def test_a_link_signs_in_once_however_many_open_it_together(hub):
    link = new_link(hub, "viewer", "auditor", name="once")
    browsers = [Console(link) for _ in range(8)]
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda browser: browser.redeem(link), browsers))
    [first] = [reply for reply in replies if reply.is_success]
    assert first.json()["session"]["rights"] == ["see", "audit"]
    assert [refusal(reply) for reply in replies if reply is not first] == [USED] * 7
    assert sum(browser.is_signed_in() for browser in browsers) == 1


@pytest.mark.parametrize(
    "body", [b"", b"{", b'{"code":1}', b'{"code":"a","roles":["admin"]}', b'{"code":"a","code":"b"}']
)
def test_a_malformed_sign_in_is_refused(hub, body):
    reply = Console(new_link(hub)).ask("POST", "/session", body)
    assert reply.status_code == 400 and "set-cookie" not in reply.headers


def test_a_stranger_cannot_send_a_large_body(hub):
    link = new_link(hub)
    padded = json.dumps(fragment(link)).encode() + b" " * 2000
    assert Console(link).ask("POST", "/session", padded).status_code == 400


@pytest.mark.parametrize("name, roles", [(" ", ["admin"]), ("a" * 257, ["admin"]), ("a", []), ("a", ["own"])])
def test_a_link_needs_a_name_and_a_role(hub, name, roles):
    assert on_socket(hub, "POST", "/v1/console/links", {"name": name, "roles": roles}).status_code == 400


def test_a_session_takes_its_own_cookie_and_its_own_token(hub):
    ada, bob = signed_in(hub), signed_in(hub, name="bob")
    [(name, value)] = ada.cookies.items()
    swapped = {"cookie": f"{name}={ada.token}", "csrf": value}
    for changed in ({"csrf": None}, {"cookie": None}, {"csrf": bob.token}, {"cookie": bob.cookie}, swapped):
        assert refusal(ada.ask("GET", "/v1/status", **changed)) == NOBODY
        assert refusal(ada.ask("POST", "/v1/reload", **changed)) == NOBODY
        assert refusal(ada.ask("DELETE", "/session", **changed)) == NOBODY
        assert ada.ask("GET", "/session", **changed).json() == {"session": None, "oidc": False}
    # Another server on this host can set a cookie of the same name.
    assert ada.ask("GET", "/v1/status", cookie=f"{name}=planted; {ada.cookie}").is_success
    shown = ada.ask("GET", "/session")
    assert shown.json()["session"]["operator"]["name"] == "ada" and ada.token not in shown.text


def test_no_secret_of_a_session_is_stored_or_printed(hub):
    link = new_link(hub)
    ada = Console(link)
    ada.redeem(link)
    ada.post("/v1/reload")
    written = b"".join(files_in(hub.folder)) + ada.ask("GET", "/v1/console/sessions").content
    written += json.dumps(hub.log()).encode()
    for secret in (fragment(link)["code"], ada.token, *ada.cookies.values()):
        assert len(secret) >= 43 and secret.encode() not in written


def test_signing_out_ends_that_session_and_its_streams(hub, alice):
    ada, elsewhere = signed_in(hub), signed_in(hub)
    events, cookie = following(ada, alice), ada.cookie
    ada.done("DELETE", "/session")
    assert ada.cookies == {} and refusal(ada.ask("GET", "/v1/status", cookie=cookie)) == NOBODY
    breaks_off(events)
    assert elsewhere.is_signed_in()


def test_an_operator_is_signed_out_by_name_and_everybody_at_once(hub, alice):
    hub.cli("console", "sign-out", "--all")
    ada, bob = signed_in(hub), signed_in(hub, "approver", name="bob")
    hers, his, spare = (new_link(hub, name=name) for name in ("ada", "bob", "bob"))
    her_stream, his_stream = following(ada, alice), following(bob, alice)
    assert [one["name"] for one in ask(hub, "console", "sessions")] == ["ada", "bob"]

    assert hub.cli("console", "sign-out", "ada").stdout == "ended 1 session\n"
    breaks_off(her_stream)
    assert (ada.is_signed_in(), bob.is_signed_in()) == (False, True)
    assert refusal(Console(hers).redeem(hers)) == USED and Console(his).redeem(his).is_success

    hub.cli("console", "sign-out", status=2)
    assert hub.cli("console", "sign-out", "--all").stdout == "ended 2 sessions\n"
    breaks_off(his_stream)
    assert not bob.is_signed_in() and refusal(Console(spare).redeem(spare)) == USED
    assert ask(hub, "console", "sessions") == []


def test_a_request_whose_body_comes_after_a_sign_out_is_not_carried_out(hub, alice):
    ada = signed_in(hub, name="slow")

    def body():
        yield b" "
        eventually(lambda: [it for it in hub.log(kind="operator") if "slow" in str(it.get("operator"))])
        hub.cli("console", "sign-out", "slow")
        yield json.dumps(alice.did).encode()

    headers = {"origin": ada.origin, "cookie": ada.cookie, CSRF: ada.token}
    # The hub may hang up first.
    with contextlib.suppress(httpx.TransportError):
        assert HTTP.post(f"{ada.origin}/v1/partners/revoke", content=body(), headers=headers).is_error
    assert not ada.is_signed_in() and not hub.log(kind="partner_revoked", partner=alice.did)


def test_a_session_expires_and_a_restart_ends_all(new_hub):
    config = f'{AGENTS}\n[operators]\nlisten = "127.0.0.1:{free_port()}"\n'
    hub = new_hub(config).start()
    alice, lasting, unused = hub.admit("shell"), signed_in(hub), new_link(hub)
    task = alice.send("shell", "sleep 600", wait=False)
    hub.configure(config + 'session = "5s"')
    hub.cli("reload")
    brief = signed_in(hub)
    breaks_off(brief.events(f"/v1/tasks/{task['id']}/events"))
    eventually(lambda: not brief.is_signed_in())
    assert lasting.is_signed_in()
    hub.stop()
    hub.start()
    assert not lasting.is_signed_in() and refusal(Console(unused).redeem(unused)) == USED


def test_only_the_consoles_own_origin_may_ask(hub):
    ada, link = signed_in(hub), new_link(hub)
    port = httpx.URL(link).port
    others = ("null", "https://evil.example", f"http://127.0.0.1:{port + 1}", f"https://127.0.0.1:{port}")
    for origin in (*others, f"http://localhost:{port}", f"{ada.origin}.evil.example", f"{ada.origin}/"):
        for path in ("/", "/session", "/v1/status", "/oidc/start"):
            assert refusal(ada.ask("GET", path, origin=origin)) == WRONG_ORIGIN
        assert refusal(ada.ask("OPTIONS", "/v1/reload", origin=origin)) == WRONG_ORIGIN
    for origin in (*others, None):
        for method, path in (("POST", "/v1/reload"), ("DELETE", "/session"), ("PUT", "/v1/workers/w/state")):
            assert refusal(ada.ask(method, path, origin=origin)) == WRONG_ORIGIN
        assert refusal(Console(link).redeem(link, origin=origin)) == WRONG_ORIGIN
    assert ada.ask("GET", "/v1/status", origin=ada.origin).is_success
    assert Console(link).redeem(link).is_success


def test_only_a_loopback_name_is_the_consoles_host(hub):
    ada = signed_in(hub)
    for host in ("localhost", "localhost:8443", "127.0.0.1:1", "127.9.9.9:80", "[::1]:7421"):
        origin = f"http://{host}".removesuffix(":80")
        assert ada.ask("POST", "/v1/console/sign-out", {"name": "x"}, host=host, origin=origin).is_success
    for host in ("evil.example", "localhost.evil.example", "127.0.0.1.evil.example", "0.0.0.0", "[", "a b"):
        for path in ("/", "/session", "/v1/status"):
            assert refusal(ada.ask("GET", path, host=host)) == WRONG_HOST
        assert refusal(ada.ask("POST", "/v1/reload", host=host, origin=f"http://{host}")) == WRONG_HOST
    forwarded = {"host": "evil.example", "x-forwarded-host": ada.host}
    assert refusal(ada.ask("GET", "/", **forwarded)) == WRONG_HOST


@pytest.mark.parametrize("behind_proxy", [False, True])
def test_with_a_public_url_only_that_origin_is_the_consoles(new_hub, behind_proxy):
    address = f"127.0.0.1:{free_port()}"
    table = f'listen = "{address}"\npublic_url = "{PUBLIC}"\nbehind_proxy = {json.dumps(behind_proxy)}'
    link = new_link(new_hub(f"[operators]\n{table}").start())
    assert link.startswith(f"{PUBLIC}/#code=")
    ada = Console(link, f"http://{address}")
    name, rules = cookie_of(reply := ada.redeem(link))
    assert name == "__Host-lazaret" and rules["secure"] and "domain" not in rules
    assert "max-age" in reply.headers["strict-transport-security"]
    assert ada.ask("POST", "/v1/reload", host="console.example:443").is_success
    for host in (address, "console.example:8443", "evil.example"):
        # A proxy may write any name there.
        assert ada.ask("GET", "/v1/status", host=host).status_code == (200 if behind_proxy else 403)
        for origin in (f"https://{host}", f"http://{host}"):
            assert ada.ask("POST", "/v1/reload", host=host, origin=origin).status_code == 403
    assert refusal(ada.ask("POST", "/v1/reload", origin="http://console.example")) == WRONG_ORIGIN


def test_every_kind_of_reply_says_how_it_may_be_used(hub, alice):
    link, viewer = new_link(hub), signed_in(hub, "viewer")
    ada, task = Console(link), alice.send("echo", "<script>alert(1)</script>")
    signing_in = ada.redeem(link)
    usual = {"path": "/", "httponly": True, "samesite": "Strict", "max-age": str(8 * 3600)}
    assert cookie_of(signing_in) == (f"lazaret-{httpx.URL(link).port}", usual)
    paths = ["/", "/session", "/v1/status", "/v1/metrics", "/v1/log/bundle", f"/v1/tasks/{task['id']}/events"]
    replies = [signing_in, *(ada.ask("GET", path) for path in paths)]
    assert {reply.status_code for reply in replies} == {200}
    others = [
        (303, ada.ask("GET", "/oidc/start")),
        (400, ada.ask("GET", "/v1/tasks?limit=many")),
        (400, ada.ask("GET", "/v1/labels/%3Cb%3E")),
        (401, Console(link).ask("GET", "/v1/status")),
        (403, ada.ask("GET", "/", host="evil.example")),
        (403, ada.ask("OPTIONS", "/v1/status", origin="https://evil.example")),
        (403, viewer.ask("POST", "/v1/reload")),
        (404, ada.ask("GET", "/assets/absent.js")),
        (405, ada.ask("PATCH", "/session")),
    ]
    assert [reply.status_code for _, reply in others] == [status for status, _ in others]
    for headers in (reply.headers for reply in (*replies, *(reply for _, reply in others))):
        policy = dict(part.strip().split(" ", 1) for part in headers["content-security-policy"].split(";"))
        assert set(policy.values()) == {"'none'", "'self'", "'script'"} and policy["script-src"] == "'self'"
        closed = ("default-src", "base-uri", "form-action", "frame-ancestors", "trusted-types")
        assert {policy[name] for name in closed} == {"'none'"} and "require-trusted-types-for" in policy
        assert (headers["x-content-type-options"], headers["cache-control"]) == ("nosniff", "no-store")
        assert headers["x-frame-options"] == "DENY"
        apart = ("referrer-policy", "cross-origin-opener-policy", "cross-origin-resource-policy")
        assert {headers[name] for name in apart} == {"same-origin"}
        assert not [it for it in headers if it.startswith(("access-control", "www-auth", "strict-"))]
    assert [it.request.url.path for it in replies if "html" in it.headers["content-type"]] == ["/"]


def test_the_listener_speaks_tls_and_http_2_and_takes_a_new_certificate(new_hub):
    port = free_port()
    hub = new_hub(f'[operators]\nlisten = "127.0.0.1:{port}"\n{TLS}')
    ca = certificates(hub.folder).ca
    link = new_link(hub.start())
    assert link.startswith(f"https://127.0.0.1:{port}/#")
    ada = Console(link, ca=ca)
    assert cookie_of(reply := ada.redeem(link))[1]["secure"] and "strict-transport-security" in reply.headers
    with pytest.raises(httpx.TransportError):
        HTTP.get(f"http://127.0.0.1:{port}/")

    def curl(*headers):
        command = ["curl", "-s", "--noproxy", "*", "--http2", "--cacert", ca, "-o", "/dev/null", "-XPOST"]
        command += ["-w", "%{http_version} %{http_code}", *(f"-H{header}" for header in headers)]
        return subprocess.check_output([*command, f"{ada.origin}/v1/reload"], text=True)

    # HTTP/2 has `:authority` for a host, and may split the cookies.
    proof = ("cookie: other=1", f"cookie: {ada.cookie}", f"{CSRF}: {ada.token}")
    assert curl(*proof, f"origin: {ada.origin}") == "2 200"
    assert curl(*proof[:2], f"origin: {ada.origin}") == "2 401"
    assert curl(*proof) == curl(*proof, "host: evil.example", "origin: https://evil.example") == "2 403"

    certificates(hub.folder)
    hub.cli("reload")
    assert curl(*proof, f"origin: {ada.origin}") == "2 200"


@pytest.mark.own_store
def test_no_port_is_open_until_a_link_is_asked_for(new_hub):
    hub = new_hub()
    assert "not_serving" in hub.cli("console", status=1).stderr
    ask(hub.start(), "status")
    before = listeners(hub)
    assert before == {f"0100007F:{hub.port:04X}"}
    [port] = {httpx.URL(hub.cli("console").stdout.strip()).port for _ in range(2)}
    assert listeners(hub) - before == {f"0100007F:{port:04X}"}


def test_neither_listener_knows_the_others_routes_or_proofs(hub, alice):
    ada, link = signed_in(hub), new_link(hub)
    astray = Console(hub.url)
    astray.cookies, astray.token = ada.cookies, ada.token
    for path in ("/session", "/oidc/start", "/v1/status", "/v1/metrics", "/v1/openapi.json", "/metrics"):
        assert astray.ask("GET", path).status_code == 404
    assert astray.ask("POST", "/session", fragment(link)).status_code == 404
    assert ada.ask("GET", "/").text != astray.ask("GET", "/").text
    as_admin = Caller(hub.url, {"cookie": ada.cookie, CSRF: ada.token})
    assert as_admin.rpc("echo", "ListTasks").status_code == 401

    token = alice.token()
    bearer = Console(link).ask("GET", "/v1/status", authorization=f"Bearer {token}", csrf=token)
    signed = Caller(ada.origin, alice.headers, alice.keys).request("/v1/status", method="GET")
    assert refusal(bearer) == refusal(HTTP.send(signed)) == NOBODY
    for path in ("/agents/open/", "/token"):
        assert ada.ask("POST", path, {}).status_code == 404
