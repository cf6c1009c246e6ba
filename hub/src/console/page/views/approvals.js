// The inbox. A row can move as it refreshes, so none has a button: an answer is given on the
// approval's own page, which shows one request for as long as it is open.

import { get } from "../api.js";
import { party, withNames } from "../directory.js";
import { h } from "../dom.js";
import { sentence } from "../format.js";
import { live } from "../live.js";
import { address } from "../router.js";
import {
  card,
  code,
  command,
  empty,
  heading,
  link,
  muted,
  prose,
  status,
  table,
  tabs,
  when,
} from "../widgets.js";

const COLUMNS = [
  [
    "Request",
    (it) => [
      link(["approvals", it.id], code(it.what)),
      h("small.muted.clamped", it.note ?? prose(sentence(it.reason))),
    ],
    "wide",
  ],
  ["Effect", (it) => (it.effect ? status(it.effect) : muted("—"))],
  ["Agent", (it) => it.agent ?? muted("—"), "whole"],
  ["Partner", (it) => party(it.partner)],
  ["Asked", (it) => when(it.created), "whole"],
];

export function approvals({ signal, query }) {
  const all = Boolean(query.all);
  const last = all ? ["State", (it) => status(it.state)] : ["Expires", (it) => when(it.expires), "whole"];

  function render(found) {
    // The oldest first while they wait, so that a new one moves none.
    const rows = found
      .filter((it) => all || it.state === "pending")
      .sort((a, b) => (new Date(a.created) - new Date(b.created)) * (all ? -1 : 1));
    const none = () =>
      empty(
        "approvals",
        all ? "Nothing has needed approval yet" : "Nothing waits for you",
        "An action is held here when its rule has ask = true, or when a policy or a hook asks.",
        command("approval", "list"),
      );
    return card(null, rows.length ? table([...COLUMNS, last], rows, (it) => it.id) : none(), { flush: true });
  }

  const load = () => withNames(signal, get("/v1/approvals", { all }, signal));
  return [
    heading("Approvals", { about: "Actions that are held until somebody says yes." }),
    tabs("Approvals", [
      ["Waiting", address(["approvals"]), !all],
      ["History", address(["approvals"], { all: true }), all],
    ]),
    live(signal, { load, render, every: all ? 10_000 : 1500 }).element,
  ];
}
