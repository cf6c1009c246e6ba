// One sandbox, its checkpoints, and what can be done to it.

import { Refusal, get, path, post, remove } from "../api.js";
import { withNames } from "../directory.js";
import { h, patch } from "../dom.js";
import { bytes, milliseconds, sentence } from "../format.js";
import { ask, tell } from "../forms.js";
import { live } from "../live.js";
import { go } from "../router.js";
import {
  badge,
  button,
  card,
  code,
  command,
  copyable,
  empty,
  facts,
  failure,
  heading,
  link,
  muted,
  shortId,
  status,
  table,
  taskLink,
  toast,
  when,
} from "../widgets.js";
import { owner } from "./sandboxes.js";

const ROLLS_BACK =
  "It is taken back to what it knew then, and loses all since. What it has done outside is not undone, and it may do that again.";

function about(it) {
  return facts([
    ["Name", copyable(it.name, "name")],
    ["Agent", link(["agents", it.agent], it.agent)],
    ["Tier", it.tier],
    ["For", owner(it)],
    ["Context", it.context && code(it.context)],
    ["Tasks", it.tasks.length ? h("span.chips", it.tasks.map(taskLink)) : muted("None")],
    [
      "A checkpoint holds",
      it.kind !== "command" &&
        (it.saves_memory ? "Memory and files" : "Files only: its program starts afresh"),
    ],
    ["On disk", it.saved > 0 && bytes(it.saved)],
    ["Archive", it.archive && code(it.archive)],
    ["Replica", it.replica],
    ["Worker", it.worker],
    ["CPU", it.usage?.cpu_us != null && milliseconds(it.usage.cpu_us / 1000)],
    ["Peak memory", it.usage?.peak_memory != null && bytes(it.usage.peak_memory)],
    ["Created", when(it.created)],
  ]);
}

function showChanges(from, changes) {
  const columns = [
    ["Change", (it) => status(it.kind)],
    ["Path", (it) => code(it.path), "wide"],
  ];
  tell(
    `Changes since checkpoint ${from}`,
    changes.length ? table(columns, changes, (it) => it.path) : h("p.muted", "No file has changed."),
  );
}

export function sandbox({ signal, id }) {
  const title = `Sandbox ${shortId(id)}`;
  const above = () => link(["sandboxes"], "Sandboxes");
  const [head, trouble] = [h("div", heading(title, { above: above() })), h("div.slot")];
  const send = (operation, body) => post(path`/v1/sandboxes/${id}/${operation}`, body);
  const offer = (label, click, more) => button(label, click, { right: "administer", ...more });

  const report =
    (said) =>
    ({ note, skipped }) => {
      toast([
        skipped ? "Nothing has changed since the last checkpoint." : said,
        note && ` ${sentence(note)}`,
      ]);
      return region.refresh();
    };

  const act = (run, then) => async () => {
    if (head.ariaBusy) return;
    head.ariaBusy = "true";
    patch(trouble);
    try {
      const result = await run();
      head.ariaBusy = null;
      if (!signal.aborted) then(result);
    } catch (error) {
      head.ariaBusy = null;
      patch(trouble, failure(error));
    }
  };

  const confirm = (verb, what, warning, words, run, then) => () =>
    ask({
      title: `${verb} ${what}?`,
      verb,
      danger: true,
      content: [h("p.subject", code(id)), h("p", warning), command("sandbox", words[0], id, words.slice(1))],
      run,
      then,
    });

  const fork = (checkpoint) =>
    act(
      () => send("fork", { checkpoint }),
      (done) => {
        toast("This is the fork.");
        go(["sandboxes", done.sandbox.name]);
      },
    );

  function actions({ state, kind, tier }) {
    const isWhole = kind !== "command" && tier !== "confidential";
    const is = (...states) => isWhole && states.includes(state);
    const packs = "It is paused and packed into one file, and its other checkpoints are removed.";
    const kills = "It ends without being saved, and its tasks fail. Checkpoints that you have saved stay.";
    const deletes = "It ends, its tasks fail, and all that is saved of it is removed for good.";
    return [
      is("running") &&
        offer(
          "Checkpoint",
          act(() => send("checkpoints"), report("Saved a checkpoint.")),
        ),
      is("running") &&
        offer(
          "Pause",
          act(() => send("pause"), report("Paused.")),
        ),
      is("paused", "archived") &&
        offer(
          "Resume",
          act(() => send("resume"), report("Resumed.")),
          { kind: "primary" },
        ),
      is("running", "paused") && offer("Fork", fork()),
      is("running", "paused") &&
        offer(
          "Archive",
          confirm("Archive", "this sandbox", packs, ["archive"], () => send("archive"), report("Archived.")),
        ),
      state === "running" &&
        offer(
          "Kill",
          confirm("Kill", "this sandbox", kills, ["kill"], () => send("kill"), ended("Killed.")),
          { kind: "danger" },
        ),
      kind !== "command" &&
        offer(
          "Delete",
          confirm(
            "Delete",
            "this sandbox",
            deletes,
            ["delete"],
            () => remove(path`/v1/sandboxes/${id}`),
            ended("Deleted."),
          ),
          { kind: "danger" },
        ),
    ];
  }

  const ended = (said) => (done) => {
    if (done.sandbox.state !== "gone") return report(said)(done);
    toast(said);
    go(["sandboxes"]);
  };

  function rowActions({ state, base }, { number }) {
    const small = (label, click) =>
      offer(label, click, { kind: "small", name: `${label}: checkpoint ${number}` });
    const flag = ["--checkpoint", number];
    const forget = () => remove(path`/v1/sandboxes/${id}/checkpoints/${number}`);
    return (
      state !== "archived" &&
      h(
        "span.actions",
        small(
          "Diff",
          act(
            () => send("diff", { from: number }),
            (changes) => showChanges(number, changes),
          ),
        ),
        small("Fork", fork(number)),
        small(
          "Roll back",
          confirm(
            "Roll back",
            `to checkpoint ${number}`,
            ROLLS_BACK,
            ["rollback", ...flag],
            () => send("rollback", { checkpoint: number }),
            report("Rolled back."),
          ),
        ),
        !(state === "paused" && number === base) &&
          small(
            "Delete",
            confirm(
              "Delete",
              `checkpoint ${number}`,
              "It is removed for good.",
              ["delete", ...flag],
              forget,
              ended("Deleted the checkpoint."),
            ),
          ),
      )
    );
  }

  async function load() {
    const found = (await withNames(signal, get("/v1/sandboxes", {}, signal))).find((it) => it.name === id);
    if (!found)
      throw new Refusal(404, "unknown_sandbox", "this sandbox has ended, and nothing of it is saved");
    const saved = found.checkpoints ? await get(path`/v1/sandboxes/${id}/checkpoints`, {}, signal) : [];
    return [found, saved];
  }

  function render([it, saved]) {
    patch(head, heading(title, { above: above(), beside: status(it.state), actions: actions(it) }));
    const columns = [
      [
        "No.",
        ({ number }) => [number, number === it.base && [" ", badge("info", "Last saved or restored")]],
        "whole",
      ],
      ["Saved", (one) => when(one.created), "whole"],
      ["Holds", (one) => (one.memory ? "Memory and files" : "Files")],
      ["Kept by", (one) => (one.pinned ? "Operator" : one.named ? "Caller" : "Hub")],
      ["Size", (one) => bytes(one.size), "figure"],
      [h("span.unseen", "Actions"), (one) => rowActions(it, one), "figure"],
    ];
    const none = () =>
      empty("sandboxes", "No checkpoints", "Save one to compare with, fork from or roll back to.");
    return [
      card("About", [
        about(it),
        it.state === "running" && it.kind !== "command" && command("sandbox", "exec", id, "--", "ls", "/tmp"),
      ]),
      it.kind !== "command" &&
        card("Checkpoints", saved.length ? table(columns, saved, (one) => one.number) : none(), {
          flush: true,
        }),
    ];
  }

  const region = live(signal, { load, render, every: 2000 });
  return [head, trouble, region.element];
}
