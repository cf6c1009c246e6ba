// The sandboxes that are in use or saved.

import { get, post } from "../api.js";
import { party, withNames } from "../directory.js";
import { bytes, sentence } from "../format.js";
import { ask, field, select } from "../forms.js";
import { live } from "../live.js";
import { go } from "../router.js";
import {
  button,
  card,
  command,
  empty,
  heading,
  link,
  muted,
  sandboxName,
  status,
  table,
  toast,
  when,
} from "../widgets.js";

export const owner = (it) => party(it.partner ?? (it.kind === "operator" ? "operator" : null));

const COLUMNS = [
  ["Sandbox", (it) => link(["sandboxes", it.name], sandboxName(it.name)), "whole"],
  ["Agent", (it) => link(["agents", it.agent], it.agent)],
  ["State", (it) => status(it.state)],
  ["Tier", (it) => it.tier, "whole"],
  ["For", owner],
  ["Tasks", (it) => it.tasks.length, "figure"],
  ["Checkpoints", (it) => it.checkpoints, "figure"],
  ["On disk", (it) => (it.saved ? bytes(it.saved) : muted("—")), "figure"],
  ["Created", (it) => when(it.created), "figure"],
];

async function spawn(signal) {
  const offer = await get("/v1/agents", {}, signal).catch((error) => {
    if (!signal.aborted) toast(sentence(error.message));
  });
  if (!offer || document.querySelector("dialog[open]")) return;
  const names = offer.agents.filter((it) => it.tier).map((it) => it.name);
  if (!names.length) return toast("No agent of this hub runs in a sandbox.");
  ask({
    title: "Spawn a sandbox",
    verb: "Spawn",
    content: field(
      "Agent",
      select("agent", names),
      "The sandbox is yours. It gets no task, and so no egress.",
    ),
    run: (data) => post("/v1/sandboxes", { agent: data.get("agent") }),
    then: ({ sandbox }) => go(["sandboxes", sandbox.name]),
  });
}

export function sandboxes({ signal }) {
  const none = () =>
    empty(
      "sandboxes",
      "No sandbox is in use",
      "One appears while a task runs, and stays if it is saved. Warm ones in the pool are not listed.",
      command("sandbox", "spawn", "AGENT"),
    );
  const render = (all) =>
    card(null, all.length ? table(COLUMNS, all, (it) => it.name) : none(), { flush: true });
  const load = () => withNames(signal, get("/v1/sandboxes", {}, signal));
  const actions = button("Spawn a sandbox", () => spawn(signal), { kind: "primary", right: "administer" });
  return [
    heading("Sandboxes", {
      about: "Where agents run. Open one to pause it, fork it or take it back in time.",
      actions,
    }),
    live(signal, { load, render, every: 2000 }).element,
  ];
}
