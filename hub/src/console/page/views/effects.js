// What a task has changed outside, and taking that back.

import { get, path, post } from "../api.js";
import { h } from "../dom.js";
import { counted } from "../format.js";
import { ask } from "../forms.js";
import { live } from "../live.js";
import { button, card, code, command, empty, muted, status, table, toast, when } from "../widgets.js";

export function effects({ signal, id, hasEnded }) {
  const undo =
    ({ number, what }) =>
    () =>
      ask({
        title: `Undo write ${number}?`,
        verb: "Undo",
        danger: true,
        content: [
          h("p.subject", code(what)),
          h(
            "p",
            "The hub sends the request that the rule names as its undo, with the write's own headers and secrets.",
          ),
          command("task", "undo", id, number),
        ],
        async run() {
          const undone = await post(path`/v1/tasks/${id}/undo`, { number }).finally(region.refresh);
          const failed = undone.find((it) => it.failure);
          if (failed) throw new Error(failed.failure);
          return undone;
        },
        then: (undone) => toast(`Took back ${counted(undone.length, "write")}.`),
      });
  const offer = (it) =>
    it.has_undo &&
    ["answered", "undo_unknown"].includes(it.state) &&
    button("Undo", undo(it), {
      kind: "small",
      right: "administer",
      name: `Undo write ${it.number}`,
      reason: !hasEnded() && "A write can be undone once its task has ended.",
    });
  const columns = [
    ["No.", (it) => it.number],
    ["Request", (it) => code(it.what), "wide"],
    ["Effect", (it) => status(it.effect)],
    ["State", (it) => [status(it.state), it.status && muted(` ${it.status}`)], "whole"],
    ["Made", (it) => when(it.made), "whole"],
    [h("span.unseen", "Actions"), offer, "figure"],
  ];
  const none = () => empty("tasks", "No writes", "This task has sent nothing that counts as a write.");
  const region = live(signal, {
    load: () => get(path`/v1/tasks/${id}/effects`, {}, signal),
    render: (all) =>
      card("Writes", all.length ? table(columns, all, (it) => it.number) : none(), { flush: true }),
    every: () => (hasEnded() ? 10_000 : 1500),
  });
  return region.element;
}
