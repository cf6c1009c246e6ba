"""The routes of ANP and ACP, for `test_every_route.py`."""

import json

from anp_world import over_anp

from harness.partner import HTTP, refusal

# With no name, a hub has no web DID. `test_anp.py` reads these documents from one that has.
DID_DOCUMENTS = [
    "/.well-known/did.json",
    "/did.json",
    "/anp/e1_{key}/did.json",
    "/agents/{agent}/did.json",
    "/agents/{agent}/e1_{key}/did.json",
]
OPEN_TO_ALL = ["/agents/{agent}/ad.json", "/agents/{agent}/openrpc.json", "/acp/ping", "/acp/agents/{agent}"]
SAID = {"parts": [{"content": "true"}]}


def try_routes(nobody, ungranted, other, task):
    """`task` is somebody's on `shell`, which `other` may use too. Returns the routes that were tried."""
    tried = set()

    def send(caller, route, body=None):
        tried.add(route)
        method, path = route.format(agent="shell", key="A" * 43, run=task).split()
        return HTTP.send(caller.request(path, json.dumps(body).encode() if body else b"", method))

    refused = [(nobody, "credential_required"), (ungranted, "agent_not_granted")]
    methods = send(nobody, "GET /agents/{agent}/openrpc.json").json()["methods"]
    for caller, expected in [*refused, (other, "task_not_found")]:
        for method in methods[:-1]:
            names = [parameter["name"] for parameter in method["params"]]
            params = {"task_id": task} | ({"text": "true"} if "text" in names else {})
            assert refusal(over_anp(caller, "shell", method["name"], **params))[1] == expected
        for route, body in [
            ("GET /acp/runs/{run}", None),
            ("GET /acp/runs/{run}/events", None),
            ("POST /acp/runs/{run}", {"await_resume": {"message": SAID}}),
            ("POST /acp/runs/{run}/cancel", None),
        ]:
            assert send(caller, route, body).json()["data"]["code"] == expected, route
    for caller, expected in refused:
        run = {"agent_name": "shell", "input": [SAID]}
        assert send(caller, "POST /acp/runs", run).json()["data"]["code"] == expected

    for caller, listed in (nobody, ["open"]), (ungranted, ["echo", "open"]):
        for route, member in ("GET /acp/agents", "agents"), ("GET /.well-known/agent-descriptions", "items"):
            assert [agent["name"] for agent in send(caller, route).json()[member]] == listed
    public = [send(nobody, f"GET {path}") for path in OPEN_TO_ALL]
    for response in *public, over_anp(nobody, "shell", methods[-1]["name"]):
        assert response.status_code == 200 and task not in response.text
    for path in DID_DOCUMENTS:
        assert refusal(send(nobody, f"GET {path}")) == (404, "no_web_did")
    assert HTTP.get(f"{nobody.url}/acp/sessions/{task}").json()["code"] == "not_found"
    return tried | {"POST /agents/{agent}/anp", "* /acp/{*rest}"}
