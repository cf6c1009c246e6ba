// The agents that the hub serves.

import { get } from "../api.js";
import { h } from "../dom.js";
import { counted } from "../format.js";
import { live } from "../live.js";
import { badge, card, command, empty, heading, link, muted, table } from "../widgets.js";

export const KINDS = {
  command: "Command",
  a2a: "A2A server",
  interpreter: "Interpreter",
  remote: "Remote agent",
};

export const callers = (agent) =>
  h(
    "span.chips",
    agent.public ? badge("warn", "Anyone") : badge("plain", "Partners"),
    agent.attestation && badge("info", "Must attest"),
  );

function reach({ tier, egress, secrets, tools, models, calls }) {
  const all = {
    "egress rule": egress,
    secret: Object.keys(secrets),
    tool: tools,
    model: models,
    agent: calls,
  };
  const some = Object.entries(all).filter(([, given]) => given.length);
  return (
    some.map(([name, given]) => counted(given.length, name)).join(", ") ||
    muted(tier ? "Nothing" : "Not confined by this hub")
  );
}

const COLUMNS = [
  [
    "Agent",
    (it) => [link(["agents", it.name], h("bdi.strong", it.name)), h("small.muted.clamped", it.description)],
    "wide",
  ],
  ["Kind", (it) => KINDS[it.kind] ?? it.kind, "whole"],
  ["Tier", (it) => it.tier ?? muted("—"), "whole"],
  ["Callers", callers],
  ["May reach", reach],
];

export function agents({ signal }) {
  const none = () =>
    empty(
      "agents",
      "No agents yet",
      "Add an [agents.NAME] table to the configuration, and load it.",
      command("reload"),
    );
  const render = ({ agents }) =>
    card(null, agents.length ? table(COLUMNS, agents, (it) => it.name) : none(), { flush: true });
  return [
    heading("Agents", { about: "What runs here, who may call it, and what it may reach." }),
    live(signal, { load: () => get("/v1/agents", {}, signal), render, every: 15_000 }).element,
  ];
}
