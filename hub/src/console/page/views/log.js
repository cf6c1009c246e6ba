// Searches the provenance log, the newest entries first.

import { Refusal, get } from "../api.js";
import { withNames } from "../directory.js";
import { h } from "../dom.js";
import { KINDS, entryLine } from "../entries.js";
import { counted, local, number } from "../format.js";
import { checkbox, field, form, input, select } from "../forms.js";
import { live } from "../live.js";
import { may } from "../rights.js";
import { setQuery } from "../router.js";
import { button, card, command, empty, forbidden, heading, muted, pager, taskLink } from "../widgets.js";

const PAGE = 50;
const TEXTS = {
  partner: "Partner",
  agent: "Agent",
  task: "Task ID",
  host: "Host",
  secret: "Secret",
  label: "Label",
};
const TIMES = { since: "Since", until: "Until" };
const FILTERS = [...Object.keys({ ...TEXTS, ...TIMES }), "kind", "verdict", "outside"];

/** Times go into the address in UTC, so that it means the same to whoever is sent it. */
function filtersOf(given) {
  const value = (name) => {
    const text = given[name]?.trim();
    return name in TIMES && text ? (new Date(text).toJSON() ?? text) : text;
  };
  return Object.fromEntries(FILTERS.map((name) => [name, value(name)]).filter(([, it]) => it));
}

function controls(filters) {
  const any = (all) => [["", "Any"], ...all];
  const time = (name) =>
    input(name, { type: "datetime-local", step: 1, value: filters[name] && local(filters[name]) });
  return [
    field("Kind", select("kind", any(KINDS), filters.kind)),
    field("Verdict", select("verdict", any(["allow", "deny", "ask"]), filters.verdict)),
    Object.entries(TEXTS).map(([name, label]) => field(label, input(name, { value: filters[name] }))),
    Object.entries(TIMES).map(([name, label]) => field(label, time(name))),
    checkbox("outside", "Only what left the hub", Boolean(filters.outside)),
  ];
}

export function log({ signal, query }) {
  const head = heading("Log", {
    about: "Every decision, recorded before the hub acted on it. It holds no payloads.",
  });
  if (!may("audit")) return [head, card(null, forbidden("audit", "You cannot search the log"))];
  let [filters, before] = [filtersOf(query), query.before];

  function turn(to) {
    before = to;
    setQuery({ ...filters, before });
    region.refresh();
  }

  function load() {
    if (before && !/^\d+$/.test(before))
      throw new Refusal(400, "invalid_params", "`before` must be a number");
    const question = {
      ...filters,
      outside: Boolean(filters.outside),
      latest: PAGE,
      before: before ? Number(before) : null,
    };
    return withNames(signal, get("/v1/log/entries", { q: JSON.stringify(question) }, signal));
  }

  function render({ rows, next, size }) {
    const line = (row) =>
      entryLine(
        row,
        [h("span.index", number(row.index)), h("time", row.entry?.time ? local(row.entry.time) : "—")],
        row.entry?.task && taskLink(row.entry.task),
      );
    const flags = Object.entries(filters).map(([name, value]) =>
      name === "outside" ? "--outside" : [`--${name}`, value],
    );
    const none = () =>
      empty("log", "No entry matches", "An entry must match every filter, and each exactly.");
    const aside = muted(`${number(rows.length)} shown, of ${counted(size, "entry", "entries")} in the log`);
    return [
      card("Entries", rows.length ? h("ol.entries", rows.map(line)) : none(), { flush: true, aside }),
      pager({ newest: before && (() => turn()), older: next > 0 && (() => turn(String(next))) }),
      command("log", "query", flags, "--latest", PAGE),
    ];
  }

  const search = (data) => {
    filters = filtersOf(Object.fromEntries(data));
    turn();
  };
  const clear = () => {
    for (const control of questions.querySelectorAll("input, select")) {
      if (control.type === "checkbox") control.checked = false;
      else control.value = "";
    }
    questions.requestSubmit();
  };
  const questions = form(
    "form.filters",
    search,
    controls(filters),
    h("div.actions.last", button("Clear", clear), button("Search", null, { kind: "primary" })),
  );
  const region = live(signal, { load, render });
  return [head, questions, region.element];
}
