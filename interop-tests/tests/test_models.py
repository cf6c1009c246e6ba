"""Model calls: only allowed models, counted from each provider's replies, streams too."""

import json
import shlex

import pytest

from harness.governed import GIVE_UP, ask, codes, ended, run, shell, start
from harness.hub import eventually
from harness.keeper import prepared
from harness.models import CALLS, TOKENS, Provider, tables
from harness.partner import output


@pytest.fixture
def modelled(governed):
    with Provider() as provider:

        def make(more="", model=""):
            agent = shell(
                "a", f'models = ["openai", "anthropic", "gemini"]\n{more}', f'"* API/*", "* {provider.url}/*"'
            )
            hub, alice, provider.api = governed(tables(provider.url, model) + agent, provider)
            hub.cli("secret", "set", "model", stdin="hunter2")
            return hub, alice, provider

        yield make


def call(api, path=None, show="", **members):
    url, header, usual = CALLS[api]
    body = shlex.quote(json.dumps({"model": "small-1", **members}))
    quiet = show or "-o /dev/null -w '%{http_code} %header{lazaret-code}\\n'"
    return f'curl -s {quiet} {url}/{path or usual} -H "{header}" -d {body}\n'


@pytest.mark.parametrize(
    ("api", "path", "members"),
    [
        ("openai", None, {}),
        ("openai", None, {"stream": True}),
        ("openai", None, {"stream": True, "stream_options": {"include_usage": True}}),
        ("openai", "responses", {}),
        ("openai", "responses", {"stream": True}),
        ("anthropic", None, {}),
        ("anthropic", None, {"stream": True}),
        ("gemini", None, {}),
        ("gemini", "v1beta/models/small-1:streamGenerateContent", {}),
        ("gemini", "v1beta/models/small-1:streamGenerateContent?alt=sse", {}),
    ],
)
def test_tokens_are_counted_and_priced(modelled, api, path, members):
    hub, alice, provider = modelled()
    task = run(alice, "a", call(api, path, "-f", **members))
    assert "Hello" in output(task) and "hunter2" in str(provider.seen[0].headers)
    if members.get("stream") and api == "openai" and not path:
        assert ("prompt_tokens" in output(task)) == ("stream_options" in members)
    [allowed], [used] = (hub.once_logged(kind=kind, task=task["id"]) for kind in ("egress", "action_ended"))
    assert (allowed["effect"], allowed["model"], used["tokens"]) == ("read", "small-1", TOKENS)
    assert used["cost"] == pytest.approx((900 * 2 + 100 * 0.5 + 50 * 10) / 1e6) and "estimated" not in used
    assert [(row["used"]["tokens_in"], row["used"]["tokens_out"]) for row in ask(hub, "usage")] == [
        (1000, 50)
    ]


def test_a_reply_that_gives_no_count_costs_all_that_it_could_have_and_an_error_nothing(modelled):
    hub, alice, _ = modelled()
    task = run(alice, "a", call("openai", max_tokens=700, user="silent") + call("openai", user="error"))
    silent, failed = hub.once_logged(2, kind="action_ended", task=task["id"])
    assert silent["estimated"] and silent["tokens"]["output"] == 700 and "cost" not in failed


def test_hanging_up_dodges_no_count_and_an_estimate_is_given_back(modelled):
    hub, alice, provider = modelled('budget.cost = "0.5/h"')
    task = start(alice, "a", f"{GIVE_UP} give_up " + call("openai", max_tokens=4_000_000_000, user="slow"))
    eventually(lambda: provider.seen)
    provider.api.cue.set()
    assert output(ended(alice, "a", task)) == "143\n"
    provider.open.set()
    [allowed] = hub.log(kind="egress", model="small-1")
    assert hub.once_logged(kind="action_ended", action=allowed["hash"])[0]["tokens"] == TOKENS
    assert output(run(alice, "a", call("openai"))) == "200 \n"


def test_calls_that_come_together_cannot_run_far_past_a_budget(modelled):
    hub, alice, provider = modelled("task_budget.cost = 0.015")
    slow = call("openai", max_tokens=1000, user="slow").strip()
    task = start(alice, "a", f"for n in $(seq 8); do {slow} & done; wait")
    hub.once_logged(8, kind="egress")
    provider.open.set()
    ended(alice, "a", task)
    assert len(provider.seen) == 2


def test_only_metered_calls_to_allowed_models_go_out(modelled):
    hub, alice, provider = modelled()
    doubled = call("openai").replace('"small-1"', '"large", "model": "small-1"')
    attempts = {
        call("openai", model="large"): "model_not_allowed",
        call("gemini", "v1beta/models/large:generateContent"): "model_not_allowed",
        doubled: "unreadable_model_call",
        call("openai", MODEL="large"): "unreadable_model_call",
        call("openai", "batches"): "not_a_model_call",
        call("openai", "chat/completions/").replace("$OPENAI_API_KEY", "own"): "not_a_model_call",
        call("openai", "responses", tools=[{"type": "mcp"}]): "hosted_tool",
        call("anthropic", tools=[{"type": "web_fetch_20250910"}]): "hosted_tool",
        call("gemini", tools=[{"googleSearch": {}}]): "hosted_tool",
        call("openai", tools=[{"type": "function"}]): "allowed",
    }
    task = run(alice, "a", "".join(attempts))
    assert codes(hub, task) == list(attempts.values()) and len(provider.seen) == 1


def test_a_model_gets_only_the_labels_that_it_lists(modelled):
    label = '[labels.pii]\nsources = ["GET API/private"]\ncallers = ["*"]'
    _, alice, _ = modelled(label, 'labels = ["pii"]')
    task = run(alice, "a", "get /private >/dev/null\n" + call("openai") + call("anthropic"))
    assert output(task) == "200 \n403 label_forbids\n"


SDKS = """
import anthropic, openai
from google import genai
ask = {"model": "small-1", "messages": [{"role": "user", "content": "Hi"}]}
gpt, claude, gemini = openai.OpenAI(), anthropic.Anthropic(), genai.Client()
print(gpt.chat.completions.create(**ask).usage.prompt_tokens_details.cached_tokens)
print("".join(one.choices[0].delta.content or "" for one in gpt.chat.completions.create(**ask, stream=True)))
print(list(gpt.responses.create(model="small-1", input="Hi", stream=True))[-1].response.usage.output_tokens)
with claude.messages.stream(**ask, max_tokens=99) as stream:
    usage = stream.get_final_message().usage
print(usage.input_tokens, usage.cache_read_input_tokens, usage.output_tokens)
usage = list(gemini.models.generate_content_stream(model="small-1", contents="Hi"))[-1].usage_metadata
print(usage.cached_content_token_count, usage.candidates_token_count + usage.thoughts_token_count)
"""


@pytest.mark.long
def test_the_providers_own_sdks_need_no_setting_and_read_the_same_counts(modelled, needs):
    packages = prepared().parent / "models"
    needs(packages.exists(), "the SDKs that interop-tests/run --long installs")
    hub, alice, _ = modelled(f'mounts = ["{packages}"]\nlimits.timeout = "2m"')
    task = run(alice, "a", f"{packages}/bin/python -c {shlex.quote(SDKS)} 2>&1")
    assert output(task) == "100\nHello\n50\n900 100 50\n100 50\n"
    assert [entry["tokens"] for entry in hub.once_logged(5, kind="action_ended", task=task["id"])] == [
        TOKENS
    ] * 5
