"""`config schema` agrees with the hub about what is valid, and `config check` only looks."""

import json
import tomllib

import pytest
from jsonschema import Draft7Validator

from harness.hub import CHECKOUT, lazaret
from harness.manual import PAGES, blocks

AGENT = '[agents.a]\ndescription = "A."\ncommand = ["cat"]\n'
DEPLOYED = sorted((CHECKOUT / "deploy").rglob("lazaret.toml"))


@pytest.fixture(scope="module")
def schema():
    return json.loads(lazaret("config", "schema").stdout)


def complaints(schema, text):
    # An editor, too, gives the validator TOML's dates as strings.
    document = json.loads(json.dumps(tomllib.loads(text), default=lambda date: date.isoformat()))
    return [f"{it.json_path}: {it.message}" for it in Draft7Validator(schema).iter_errors(document)]


def check(folder, text, status):
    (folder / "lazaret.toml").write_text(text)
    return lazaret("config", "check", cwd=folder, status=status)


def test_it_is_valid_draft_7(schema):
    assert schema["$schema"] == "http://json-schema.org/draft-07/schema#"
    Draft7Validator.check_schema(schema)


@pytest.mark.parametrize("table", [None, "HubLimits", "AgentConfig", "Limits", "Budgets", "Budget"])
def test_the_main_keys_are_described(schema, table):
    keys = (schema["definitions"][table] if table else schema)["properties"]
    assert [key for key, value in keys.items() if "description" not in value] == []


@pytest.mark.parametrize("path", DEPLOYED, ids=lambda path: path.parent.name)
def test_it_accepts_what_is_deployed(schema, path):
    assert complaints(schema, path.read_text()) == []


def test_it_accepts_whatever_in_the_manual_the_hub_does(schema, tmp_path):
    """Many blocks are fragments, or other files than lazaret.toml."""
    written = [block.text for page in PAGES for block in blocks(page.read_text()) if block.language == "toml"]
    accepted = [text for text in written if check(tmp_path, text, None).returncode == 0]
    assert len(accepted) >= 15
    assert [complaint for text in accepted for complaint in complaints(schema, text)] == []


@pytest.mark.parametrize(
    "text",
    [
        AGENT + 'limits = { memory = "512MB", disk = "1.5 GiB", output = "64kib", timeout = "2 min" }',
        AGENT + 'egress = ["GET https://a.example/*", { rule = "POST https://a.example/", ask = true }]',
        AGENT + 'task_budget = { actions = [500, "10/s"], cost = 0.5 }',
        '[operators]\nlisten = "127.0.0.1:0"\nsession = "1h"\n[metrics]\nlisten = "127.0.0.1:0"',
        '#:schema ./lazaret.schema.json\n[traces]\nendpoint = "https://otlp.example"\nsample = 1',
    ],
)
def test_both_accept_the_ways_that_people_write(schema, tmp_path, text):
    check(tmp_path, text, 0)
    assert complaints(schema, text) == []


@pytest.mark.parametrize(
    "text",
    [
        'lisen = "127.0.0.1:0"',
        "listen = 7420",
        'allow_private = "127.0.0.1:9000"',
        '[metrics]\nlisten = "127.0.0.1:0"\npubic = true',
        '[traces]\nendpoint = "https://otlp.example"\nsample = "half"',
        '[operators]\nsession = "8"',
        AGENT + "egres = []",
        AGENT + 'public = "yes"',
        AGENT + 'tier = "proces"',
        AGENT + "pool = -1",
        AGENT + "limits.timeout = 60",
        AGENT + 'limits.memory = "lots"',
        AGENT + 'limits.memroy = "1GiB"',
        AGENT + 'egress = [{ rule = "GET https://a.example/", aks = true }]',
        AGENT + 'secrets.T = { secret = "t", host = ["a.example"] }',
    ],
)
def test_both_refuse_typos_and_wrong_types(schema, tmp_path, text):
    done = check(tmp_path, text, 2)
    assert f"line {len(text.splitlines())}:" in done.stderr and done.stdout == "", done.stderr
    assert complaints(schema, text)
    assert [path.name for path in tmp_path.iterdir()] == ["lazaret.toml"]


def test_a_check_that_passes_writes_nothing(tmp_path):
    lazaret("init", tmp_path)
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    assert "is valid, with 2 agents" in lazaret("config", "check", cwd=tmp_path).stdout
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


@pytest.mark.parametrize(
    "text",
    [
        'ca_files = ["missing.pem"]',
        'policies = ["missing.cedar"]',
        'tls = { certificate = "missing.pem", key = "missing.key" }',
        AGENT + 'files = "missing"',
    ],
)
def test_a_check_opens_the_files_that_are_named(tmp_path, text):
    said = check(tmp_path, text, 2).stderr
    assert "missing" in said and ", line " in said, said
