// One agent: what it may reach, its card, and a box to try it.

import { Refusal, events, get, path } from "../api.js";
import { party, withNames } from "../directory.js";
import { h, patch } from "../dom.js";
import { json } from "../format.js";
import { field, form } from "../forms.js";
import { live } from "../live.js";
import { may } from "../rights.js";
import { transcript } from "../transcript.js";
import {
  block,
  button,
  card,
  chips,
  code,
  command,
  copyable,
  facts,
  forbidden,
  heading,
  link,
  muted,
} from "../widgets.js";
import { KINDS, callers } from "./agents.js";

function terms(agent) {
  const secrets = Object.entries(agent.secrets).map(([name, hosts]) =>
    h("div", code(name), muted(" to "), chips(hosts)),
  );
  return [
    card(
      "About",
      [
        h("p", agent.description),
        facts([
          ["Address", agent.url && copyable(agent.url, "address")],
          ["Kind", KINDS[agent.kind] ?? agent.kind],
          ["Tier", agent.tier],
          ["Callers", callers(agent)],
          ["Attestation policy", agent.attestation && code(agent.attestation)],
          ["Submitted by", agent.submitted_by && party(agent.submitted_by)],
        ]),
      ],
      { aside: link(["tasks"], "Its tasks", { agent: agent.name }) },
    ),
    card(
      "May reach",
      facts(
        agent.tier
          ? [
              ["Egress", chips(agent.egress)],
              ["Secrets", secrets.length ? secrets : muted("None")],
              ["Tools", chips(agent.tools)],
              ["Models", chips(agent.models)],
              ["Agents", chips(agent.calls)],
            ]
          : [
              ["Egress", "It runs elsewhere, so this hub cannot confine it."],
              ["Secrets", secrets.length ? secrets : muted("None")],
            ],
      ),
      { aside: agent.tier && muted("All else is denied") },
    ),
  ];
}

function described(given) {
  const names = (all, name) => chips((all ?? []).map(name));
  return [
    facts([
      ["Version", given.version],
      ["Interfaces", names(given.supportedInterfaces, (it) => `${it.protocolBinding} ${it.protocolVersion}`)],
      ["Skills", names(given.skills, (it) => it.name)],
      ["Takes", names(given.defaultInputModes, String)],
      ["Gives", names(given.defaultOutputModes, String)],
    ]),
    h("details.more", h("summary", "The signed card"), block(json(given), "Agent Card")),
  ];
}

function trial(signal, name) {
  if (!may("administer")) return forbidden("administer", "You cannot run agents");
  const message = h("textarea", { name: "text", rows: 4, required: true, spellcheck: "false" });
  const [result, hint] = [h("div.slot"), h("div.slot")];
  const suggest = () =>
    patch(hint, command("run", name, message.value.startsWith("-") ? ["--"] : [], message.value || "TEXT"));
  let following;

  const run = (data) => {
    following?.abort();
    following = new AbortController();
    const options = {
      signal: AbortSignal.any([signal, following.signal]),
      body: { messageId: crypto.randomUUID(), role: "ROLE_USER", parts: [{ text: data.get("text") }] },
    };
    const stream = events("POST", path`/v1/agents/${name}/run`, options);
    result.replaceChildren(transcript(stream, { signal: options.signal, linked: true }).element);
  };
  message.addEventListener("input", suggest);
  message.addEventListener("keydown", ({ key, ctrlKey, metaKey }) => {
    if (key === "Enter" && (ctrlKey || metaKey)) message.form.requestSubmit();
  });
  suggest();
  const about = "This runs a real task under the agent's own rules, with real effects.";
  return [
    form(
      "form.stack.tight",
      run,
      field("Message", message, about),
      h("div.actions", button("Run", null, { kind: "primary" })),
    ),
    result,
    hint,
  ];
}

export function agent({ signal, id }) {
  const [right, signed] = [h("div.stack"), h("div.slot")];
  const load = async () => {
    const { agents } = await withNames(signal, get("/v1/agents", {}, signal));
    const found = agents.find((it) => it.name === id);
    if (!found) throw new Refusal(404, "unknown_agent", "the hub has no agent of that name");
    const own = live(signal, { load: () => get(path`/v1/agents/${id}/card`, {}, signal), render: described });
    signed.replaceChildren(card("Agent Card", own.element));
    right.replaceChildren(card("Try it", trial(signal, id)));
    return found;
  };
  return [
    heading(id, { above: link(["agents"], "Agents") }),
    h("div.halves.top", h("div.stack", live(signal, { load, render: terms }).element, signed), right),
  ];
}
