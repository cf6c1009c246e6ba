// Everybody's tasks, the latest first.

import { get } from "../api.js";
import { parties, party, withNames } from "../directory.js";
import { h, patch } from "../dom.js";
import { checkbox, field, form, input } from "../forms.js";
import { live } from "../live.js";
import { setQuery } from "../router.js";
import {
  button,
  card,
  command,
  empty,
  heading,
  link,
  muted,
  pager,
  status,
  table,
  taskLink,
  when,
} from "../widgets.js";

const PAGE = 50;

const COLUMNS = [
  ["Task", (it) => [taskLink(it.id), it.root && muted(" delegated")], "whole"],
  ["Agent", (it) => link(["agents", it.agent], it.agent)],
  ["Partner", (it) => party(it.partner), "wide"],
  ["State", (it) => status(it.state)],
  ["Updated", (it) => when(it.updated), "figure"],
];

export function tasks({ signal, query }) {
  let filters = { agent: query.agent, partner: query.partner, id: query.id, live: query.live };
  let { before } = query;
  const suggestions = h("datalist", { id: "partners" });

  function turn(to) {
    before = to;
    setQuery({ ...filters, before });
    region.refresh();
  }

  function render(found) {
    patch(
      suggestions,
      parties().map((it) => h("option", { value: it.name || it.did })),
    );
    const rows = found.slice(0, PAGE);
    const none = () =>
      before || Object.values(filters).some(Boolean)
        ? empty("tasks", "No task matches", "Loosen the filters to see more.")
        : empty(
            "tasks",
            "No tasks yet",
            "A task appears when a partner calls an agent, or when you run one.",
            command("run", "AGENT", "TEXT"),
          );
    return [
      card(null, rows.length ? table(COLUMNS, rows, (it) => it.id) : none(), { flush: true }),
      pager({
        newest: before && (() => turn()),
        older: found.length > PAGE && (() => turn(rows.at(-1).number)),
      }),
    ];
  }

  const search = (data) => {
    filters = Object.fromEntries(Array.from(data, ([name, value]) => [name, value.trim()]));
    turn();
  };
  const onlyLive = checkbox("live", "Only live tasks", Boolean(filters.live));
  onlyLive.addEventListener("change", ({ target }) => target.form.requestSubmit());
  const load = () => withNames(signal, get("/v1/tasks", { ...filters, before, limit: PAGE + 1 }, signal));
  const region = live(signal, { load, render, every: 2000 });
  return [
    heading("Tasks", { about: "Everything that agents have been asked to do, the latest first." }),
    form(
      "form.filters",
      search,
      field("Agent", input("agent", { value: filters.agent })),
      field(
        "Partner",
        input("partner", { value: filters.partner, list: "partners", placeholder: "Name or DID" }),
      ),
      field("Task ID", input("id", { value: filters.id, placeholder: "In full" })),
      h("div.actions", button("Filter"), onlyLive),
      suggestions,
    ),
    region.element,
  ];
}
