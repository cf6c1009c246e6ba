// One approval, with exactly what it is for, and the answer to it.

import { Refusal, get, getVerbatim, path, post } from "../api.js";
import { party, withNames } from "../directory.js";
import { h, patch } from "../dom.js";
import { local, sentence } from "../format.js";
import { field, input } from "../forms.js";
import { live } from "../live.js";
import { may, needs } from "../rights.js";
import {
  button,
  card,
  chips,
  code,
  command,
  empty,
  facts,
  failure,
  forbidden,
  heading,
  link,
  muted,
  notice,
  prose,
  status,
  taskLink,
  toast,
  when,
} from "../widgets.js";
import { held } from "./held.js";

const OPEN = ["pending", "approved"];
const OUTCOMES = {
  approved: ["good", "Approved", "It has not been used yet. Until it is, you can still reject it."],
  spent: ["good", "Approved and used", "The approval cannot be used again."],
  rejected: ["info", "Rejected", "It was not carried out."],
  expired: ["info", "Expired", "It was not carried out."],
  void: ["info", "No longer needed", "Its task ended first, and it was not carried out."],
};

function summary(it) {
  return facts([
    ["For", code(it.what)],
    ["Because", prose(sentence(it.reason))],
    ["Effect", it.effect && status(it.effect)],
    ["Agent", it.agent && link(["agents", it.agent], it.agent)],
    ["Partner", it.partner && party(it.partner)],
    ["Task", it.task && taskLink(it.task)],
    ["Labels", it.labels.length > 0 && chips(it.labels)],
    ["Asked", local(it.created)],
    ["Expires", OPEN.includes(it.state) && when(it.expires)],
  ]);
}

export function approval({ signal, id, recount }) {
  const above = () => link(["approvals"], "Approvals");
  const head = h("div", heading("Approval", { above: above() }));
  const [request, buttons] = [h("div.stack"), h("div.actions")];
  const [trouble, outcome] = [h("div.slot"), h("div.slot")];
  const note = input("note", { maxlength: 1000, placeholder: "Optional" });
  const decision = h(
    "div.slot",
    { hidden: true },
    card("Your answer", [
      field("Note", note, "It is logged. If you reject, the agent sees it too."),
      trouble,
      buttons,
    ]),
  );
  let current,
    isRead = false,
    isAnswering = false;

  const answer = (verb, done) => async () => {
    if (isAnswering) return;
    isAnswering = true;
    try {
      await post(path`/v1/approvals/${id}/${verb}`, { note: note.value.trim() || null });
      patch(trouble);
      toast(done);
    } catch (error) {
      patch(trouble, failure(error));
    }
    recount();
    await region.refresh();
    if (decision.hidden) head.querySelector("h1").focus();
    isAnswering = false;
  };

  // The request is read once, since each reading is logged. The lists say what becomes of it.
  async function load() {
    if (may("read") && !isRead) {
      const shown = await withNames(signal, getVerbatim(path`/v1/approvals/${id}`, signal));
      const gone = () =>
        empty("approvals", "The request is no longer kept", "It is erased once its approval is closed.");
      request.replaceChildren(shown.held ? held(shown) : card("The request", gone()));
      isRead = true;
      return shown;
    }
    const among = async (all) =>
      (await withNames(signal, get("/v1/approvals", { all }, signal))).find((it) => it.id === id);
    const found = (await among(false)) ?? (await among(true));
    if (!found) throw new Refusal(404, "unknown_approval", "it is not among the last thousand approvals");
    if (!may("read")) patch(request, card("The request", forbidden("read", "You cannot read the request")));
    return found;
  }

  function render(given) {
    current = given;
    const { state } = given;
    patch(head, heading("Approval", { above: above(), beside: status(state), actions: muted(code(id)) }));
    decision.hidden = !OPEN.includes(state) || !may("approve");
    // Both stay in place, so that a second click cannot land on the other.
    const reason = state !== "pending" && "It has been answered.";
    patch(
      buttons,
      button("Approve", answer("approve", "Approved."), { kind: "primary", reason }),
      button("Reject", answer("reject", "Rejected."), { kind: "danger" }),
    );
    patch(
      outcome,
      OUTCOMES[state] && notice(...OUTCOMES[state]),
      given.note && card("Note", given.note),
      state === "pending" && !may("approve") && notice("info", "You cannot answer this", needs("approve")),
    );
    return card("What the hub knows", [summary(given), command("approval", "show", id)]);
  }

  const region = live(signal, {
    load,
    render,
    every: () => (!current || OPEN.includes(current.state)) && 1500,
  });
  return [head, h("div.beside.wider", request, h("div.stack", region.element, decision, outcome))];
}
