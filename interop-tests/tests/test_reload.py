"""Changing the configuration of a serving hub."""

import json
import signal

from harness.hub import TRIAL, eventually
from harness.partner import message, output, state
from harness.puppet import echoed, sandboxed, steps

SCRIPT = '[agents.script]\ndescription = "A script."\ncommand = ["sh", "/agent/a.sh"]\nfiles = "code"\n'


def test_an_edit_takes_effect_and_drops_no_task(new_hub, gated, api):
    hub = new_hub(f'{gated}env.WORD = "old"\n{sandboxed("kept")}{sandboxed("changed")}').start()
    alice = hub.admit("gated", "kept", "changed")
    events = alice.stream("gated", message=message("curl -s $GATE >/dev/null; printf $WORD"))
    running = next(events)["task"]
    instance = echoed(alice.send("kept", contextId="c"))["instance"]
    waiting = alice.send("changed", **steps({"state": "INPUT_REQUIRED"}))

    hub.configure(f'{gated}env.WORD = "new"\n{sandboxed("kept")}{sandboxed("changed", "pool = 0")}')
    eventually(lambda: output(alice.send("gated", "printf $WORD")) == "new")
    api.open.set()
    assert state(list(events)[-1]["statusUpdate"]) == "COMPLETED"
    assert output(alice.result("gated", "GetTask", id=running["id"])) == "old"
    assert echoed(alice.send("kept", contextId="c"))["instance"] == instance
    assert state(alice.send("changed", taskId=waiting["id"])) == "COMPLETED"
    assert len({entry["digest"] for entry in hub.log(kind="config_loaded")}) == 2


def test_a_bad_edit_is_reported_and_the_old_configuration_stays(new_hub):
    hub = new_hub().start()
    alice, good = hub.admit("echo"), hub.config
    for bad, hint in [
        (good + "egres = []", "the nearest is `egress`"),
        (good.replace('"cat"', '"no-such-program"'), "no-such-program"),
        ("limits.tasks = 5\n" + good, "needs a restart"),
    ]:
        hub.configure(bad)
        assert hint in hub.cli("reload", status=2).stderr
        hub.once_said(hint)
        assert output(alice.send("echo", "still here")) == "still here"


def test_new_code_and_new_agents_are_taken_up(new_hub):
    hub = new_hub().start()
    hub.write("code/a.sh", "printf one")
    hub.configure(hub.config + SCRIPT)
    alice = hub.admit("script")
    assert output(alice.send("script")) == "one"
    hub.write("code/a.sh", "printf two")
    assert output(alice.send("script")) == "one"
    hub.process.send_signal(signal.SIGHUP)
    eventually(lambda: output(alice.send("script")) == "two")


def test_reload_needs_a_serving_hub(new_hub):
    assert "not_serving" in new_hub().cli("reload", status=1).stderr


def test_what_an_edit_forbids_stops_for_running_tasks_too(new_hub, api):
    def configured(paths, more=""):
        rules = json.dumps([f"GET {api.url}/{path}" for path in paths])
        return f'allow_private = ["{api.address}"]{sandboxed("a", f"egress = {rules}")}{more}\n{TRIAL}'

    hub = new_hub(configured(["kept", "gone"])).start()
    alice = hub.admit("a")
    id = alice.send("a", **steps({"state": "INPUT_REQUIRED"}))["id"]
    hub.configure(configured(["kep*"]))
    hub.cli("reload")
    alice.send(
        "a", wait=False, taskId=id, **steps({"fetch": f"{api.url}/kept"}, {"fetch": f"{api.url}/gone"})
    )
    eventually(lambda: hub.log(kind="egress", code="rule_withdrawn"))
    assert [request.path for request in api.seen] == ["/kept"]

    events = alice.stream("a", "SubscribeToTask", id=id)
    next(events)
    hub.configure(configured(["kep*"], 'attestation = "trial"'))
    assert list(events)[-1]["error"]["data"][0]["metadata"]["code"] == "terms_changed"
    hub.configure("")
    assert eventually(lambda: hub.log(task=id, kind="outcome"))[0]["code"] == "agent_not_granted"
