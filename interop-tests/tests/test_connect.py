"""`lazaret connect`, and the directory that it passes on."""

import contextlib
import json
import socket

import pytest

from harness import bindings
from harness.hub import TRIAL, eventually
from harness.partner import HTTP, Caller, envelope, message, output, refusal

CONFIG = f"""

[agents]
plain = {{ description = "Repeats anything.", command = ["cat"], tags = ["echo"] }}
other = {{ description = "Repeats for others.", command = ["cat"], tags = ["echo"] }}

[agents.guarded]
description = "Repeats secrets."
command = ["cat"]
attestation = "trial"
tags = ["Echo", "safe"]

{TRIAL}
"""


@pytest.fixture(scope="module")
def hub(module_hub):
    return module_hub(CONFIG).start()


@pytest.fixture(scope="module")
def alice(hub):
    return hub.admit("guarded", "plain")


@contextlib.contextmanager
def connected(hub, partner, path=""):
    flags = ("--listen", "127.0.0.1:0", "--attest", "simulated", "--json")
    with hub.spawn("connect", hub.url + path, *partner.flags, *flags) as proxy:
        try:
            yield Caller(json.loads(proxy.stdout.readline())["url"])
        finally:
            proxy.terminate()


@pytest.fixture(scope="module")
def client(hub, alice):
    with connected(hub, alice) as caller:
        yield caller


def test_it_signs_attests_and_renews_for_a_client_with_no_credential(new_hub):
    hub = new_hub(f'attestation_lifetime = "6s"{CONFIG}').start()
    with connected(hub, alice := hub.admit("guarded")) as client:
        task = client.changed({"authorization": "Bearer the client's own"}).send("guarded", "hi")
        [admission] = hub.log(task=task["id"], kind="admission")
        assert output(task) == "hi" and admission["caller"]["subject"] == alice.did and admission["simulated"]
        eventually(
            lambda: hub.log(task=client.send("guarded")["id"])[0]["appraisal"] != admission["appraisal"]
        )


def test_it_attests_for_an_agent_named_as_a_tenant(hub, alice):
    with connected(hub, alice) as client:
        reply = bindings.over_grpc(client, "", "SendMessage", {"tenant": "guarded", "message": message("hi")})
    assert output(reply["task"]) == "hi"


def test_cards_point_at_the_proxy(hub, alice, client):
    with connected(hub, alice, "/agents/plain/") as single:
        for base in f"{client.url}/agents/plain", client.url, single.url:
            card = HTTP.get(f"{base}/.well-known/agent-card.json").json()
            assert card["url"] == f"{base}/" and "securityRequirements" not in card
            assert all(f":{hub.port}" not in interface["url"] for interface in card["supportedInterfaces"])


def test_extended_cards_point_at_the_proxy_too(alice, client):
    legacy = client.changed({"a2a-version": "0.3"})
    for card in (
        client.result("plain", "GetExtendedAgentCard"),
        legacy.result("plain", "agent/getAuthenticatedExtendedCard"),
        HTTP.send(client.request("/agents/plain/extendedAgentCard", method="GET")).json(),
        bindings.over_grpc(client, "", "GetExtendedAgentCard", {"tenant": "plain"}),
    ):
        assert card["supportedInterfaces"][0]["url"] == f"{client.url}/agents/plain/"
        assert alice.did in json.dumps(card) and card["signatures"]
    assert bindings.over_grpc(client, "", "GetExtendedAgentCard", {"tenant": "other"}) == "agent_not_granted"


@pytest.mark.parametrize(
    "headers", [{"origin": "null"}, {"sec-fetch-site": "cross-site"}, {"host": "rebound.example"}]
)
def test_it_refuses_web_pages(client, headers):
    assert refusal(client.changed(headers).rpc("plain", "ListTasks")) == (403, "web_request")


@pytest.mark.parametrize(
    "path",
    [
        "/token",
        "/agents/guarded/attestation/challenge",
        "/agents/a/../../token",
        "/agents/a/%2e%2e/%2e%2e/token",
    ],
)
def test_it_hands_out_no_token_or_nonce(client, path):
    with socket.create_connection(("127.0.0.1", int(client.url.rsplit(":")[-1])), timeout=30) as connection:
        connection.sendall(f"POST {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
        assert connection.recv(12) == b"HTTP/1.1 404"


def test_it_stays_on_loopback_unless_told(hub, alice):
    assert "--expose" in hub.cli("connect", hub.url, *alice.flags, "--listen", "0.0.0.0:0", status=2).stderr


@pytest.mark.parametrize(
    ("query", "names"),
    [
        ("", ["guarded", "plain"]),
        ("tag=echo", ["guarded", "plain"]),
        ("tag=echo&tag=safe", ["guarded"]),
        ("skill=plain", ["plain"]),
        ("q=repeats+SECRET", ["guarded"]),
        ("skill=other", []),
    ],
)
def test_the_directory_lists_what_the_caller_may_use(client, query, names):
    found = HTTP.get(f"{client.url}/agents?{query}").json()["agents"]
    assert [(agent["name"], agent["url"]) for agent in found] == [
        (name, f"{client.url}/agents/{name}/") for name in names
    ]


def test_the_hub_answers_as_a_directory_and_routes_by_tenant(hub, alice):
    def send(caller, path, **params):
        return caller.post(path, envelope("SendMessage", {"message": message("anything"), **params})).json()

    assert send(alice, "/")["result"]["message"]["parts"][0] == {"text": "plain: Repeats anything.\n"}
    assert send(Caller(hub.url), "/")["result"]["message"]["parts"][1] == {"data": {"agents": []}}
    assert output(send(alice, "/", tenant="plain")["result"]["task"]) == "anything"
    assert send(alice, "/agents/plain/", tenant="guarded")["error"]["code"] == -32602
