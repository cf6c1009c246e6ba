// One task: its timeline and output, its tree, and its writes.

import { events, get, path } from "../api.js";
import { party, withNames } from "../directory.js";
import { h, patch } from "../dom.js";
import { entryLine } from "../entries.js";
import { clock, local } from "../format.js";
import { live } from "../live.js";
import { may } from "../rights.js";
import { address } from "../router.js";
import { transcript } from "../transcript.js";
import {
  button,
  card,
  code,
  command,
  copyable,
  forbidden,
  heading,
  link,
  muted,
  notice,
  shortId,
  simulated,
  status,
  tabs,
  taskLink,
  when,
} from "../widgets.js";
import { delegation } from "./delegation.js";
import { effects } from "./effects.js";

const TABS = [
  ["Timeline", undefined],
  ["Delegation graph", "graph"],
  ["Effects", "effects"],
];
const LATEST_SHOWN = 500;

function waits(task, rows) {
  const latest = new Map(
    rows.filter((it) => it.entry?.kind === "approval").map(({ entry }) => [entry.approval, entry]),
  );
  return [...latest.values()]
    .filter((it) => it.state === "pending" && !task.ended)
    .map((it) =>
      notice(
        "warn",
        "Waiting for an approval",
        code(it.what),
        h("a.button", { key: it.approval, href: address(["approvals", it.approval]) }, "Review"),
      ),
    );
}

/** Each reading is logged, so it is opened once, and again only if it broke off before the end. */
function output(signal, id) {
  if (!may("read")) return { element: forbidden("read", "You cannot read messages or output"), settle() {} };
  const element = h("div.stack.tight");
  let isBroken = false,
    isSettled = false;
  const open = async () => {
    isBroken = false;
    const shown = transcript(events("GET", path`/v1/tasks/${id}/events`, { signal }), { signal });
    element.replaceChildren(shown.element);
    isBroken = !(await shown.done);
    if (isBroken)
      element.append(h("div.actions", muted("This is no longer live."), button("Read again", open)));
  };
  open();
  return {
    element,
    settle() {
      if (!isBroken || isSettled) return;
      isSettled = true;
      open();
    },
  };
}

export function task({ signal, id, tab }) {
  const title = `Task ${shortId(id)}`;
  const above = () => link(["tasks"], "Tasks");
  const [head, body, story] = [h("div", heading(title, { above: above() })), h("div.slot"), h("div")];
  const rows = new Map();
  let from = 0,
    hasEnded = false,
    shown = LATEST_SHOWN,
    said;

  async function load() {
    for (;;) {
      const page = await withNames(signal, get(path`/v1/tasks/${id}/timeline`, { from }, signal));
      for (const row of page.rows) rows.set(row.index, row);
      from = page.next;
      if (page.next >= page.size) return page.task;
    }
  }

  function timeline() {
    said = output(signal, id);
    return h(
      "div.halves.top",
      card("Timeline", story, { flush: true, aside: muted("From the log") }),
      card("Messages and output", said.element, { aside: may("read") && muted("Your reading is logged") }),
    );
  }

  function drawStory(all) {
    const line = (row) =>
      entryLine(row, h("time", { title: local(row.entry?.time) }, clock(row.entry?.time)));
    const more = () => {
      shown += LATEST_SHOWN;
      region.refresh();
    };
    patch(
      story,
      all.length > shown && h("p.inside", button("Show earlier entries", more)),
      h("ol.entries.timeline", all.slice(-shown).map(line)),
      h("div.inside", command("task", "watch", id)),
    );
  }

  function render(task) {
    const all = [...rows.values()];
    hasEnded = task.ended;
    patch(
      head,
      heading(title, {
        above: above(),
        beside: [status(task.state), all.some((it) => it.entry?.simulated) && simulated()],
        about: [
          link(["agents", task.agent], task.agent),
          task.partner && [" for ", party(task.partner)],
          task.root && [", under task ", taskLink(task.root)],
          " · updated ",
          when(task.updated),
        ],
        actions: muted(copyable(id, "task's ID")),
      }),
    );
    if (!body.firstChild) {
      const view = tab === "graph" ? delegation : tab === "effects" ? effects : timeline;
      body.append(view({ signal, id, hasEnded: () => hasEnded }));
    }
    if (said) drawStory(all);
    if (hasEnded) said?.settle();
    const entry = ([label, name]) => [
      label,
      address(name ? ["tasks", id, name] : ["tasks", id]),
      name === tab,
    ];
    return [waits(task, all), tabs("Task", TABS.map(entry))];
  }

  // An acknowledgment or an undo can come after the end.
  const region = live(signal, { load, render, every: () => (hasEnded ? 10_000 : 700) });
  return [head, region.element, body];
}
