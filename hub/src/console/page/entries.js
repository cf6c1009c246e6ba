// The log's entries as sentences.

import { party } from "./directory.js";
import { h, lines } from "./dom.js";
import { bytes, capital, counted, json, milliseconds, words } from "./format.js";
import { code, link, muted, sandboxName, simulated, toneOf } from "./widgets.js";

const VERDICTS = { allow: "Allowed", deny: "Denied", ask: "Held" };
const CONSENTS = {
  pending: "requested",
  approved: "given",
  rejected: "refused",
  spent: "used",
  void: "no longer needed",
};

const several = (all) => Array.from(all ?? [], (it, at) => [at > 0 && ", ", code(it)]);
const because = (...codes) => codes.flat().length > 0 && muted(" (", codes.flat().join(", "), ")");
const named = (name) => h("bdi.strong", name);
const CALLERS = {
  did: party,
  agent: (name) => ["agent ", named(name)],
  operator: () => "the operator",
  anonymous: () => "an anonymous caller",
};
const caller = ({ kind, subject }) => (CALLERS[kind] ?? code)(subject);
const appraised = (whose, it) => [
  it.verdict === "accept" ? "Accepted " : "Rejected ",
  code(it.platform),
  " evidence from ",
  whose,
  because(it.reasons),
];

const SENTENCES = {
  acknowledgment: (it) => [party(it.hub), " acknowledged the receipt"],
  action_ended: (it) => [
    it.failure
      ? ["The action failed: ", code(it.failure)]
      : `Answered${it.status ? ` with ${it.status}` : ""}`,
    muted(` in ${milliseconds(it.wall_us / 1000)}, ${bytes(it.bytes_out)} out, ${bytes(it.bytes_in)} in`),
  ],
  activity: (it) =>
    `The sandbox ran ${counted(it.programs.length, "program")} and changed ${counted(it.files.length, "file")}`,
  admission: (it) => ["Admitted a message from ", caller(it.caller), " to ", named(it.agent)],
  agent_appraisal: (it) => appraised(["remote agent ", named(it.agent)], it),
  alert: (it) => ["Alert in a sandbox of ", named(it.agent), ": ", code(it.code)],
  alert_sent: (it) => ["Hook ", code(it.hook), it.delivered ? " took an alert" : " did not take an alert"],
  appraisal: (it) => appraised(caller(it.caller), it),
  approval: (it) => [
    link(["approvals", it.approval], "Approval"),
    ` ${CONSENTS[it.state] ?? it.state} for `,
    code(it.what),
    it.note && muted(" with the note ", h("q", it.note)),
  ],
  collateral_forgotten: (it) => ["Forgot collateral ", code(it.key)],
  collateral_stored: (it) => ["Stored collateral ", code(it.key), because(it.source)],
  config_loaded: () => "Loaded the configuration",
  console_link: (it) => [
    "Made a sign-in link for ",
    named(it.operator.name),
    ` as ${it.operator.roles.join(", ")}`,
  ],
  credential_lodged: (it) => ["A credential was lodged by ", caller(it.caller)],
  credential_revoked: (it) => ["Revoked credential ", code(it.credential)],
  disclosure: (it) => [
    it.withheld ? "Withheld work labelled " : "Disclosed work labelled ",
    several(it.labels),
    it.withheld ? " from " : " to ",
    code(it.to),
  ],
  dispatch: (it) => [
    "Handed the task to ",
    code(it.url),
    because(it.card_verified ? "card verified" : "card not verified"),
  ],
  effect: (it) => `Write ${it.number} is now ${words(it.state)}`,
  egress: (it) => [
    VERDICTS[it.verdict] ?? it.verdict,
    " ",
    code(`${it.method} ${it.url}`),
    it.secrets?.length > 0 && [" with secret ", several(it.secrets)],
    because(it.verdict === "allow" && it.code !== "replayed" ? (it.effect ?? []) : it.code),
  ],
  erased: (it) => `Erased the ${it.what} of ${counted(it.tasks.length, "task")}`,
  guest_appraisal: (it) => appraised(["a VM of ", named(it.agent)], it),
  hook: (it) => ["Hook ", code(it.hook), ` said ${it.verdict ?? "nothing"} at ${words(it.on)}`],
  hub_started: (it) => [`The hub started, version ${it.version}`, because(it.replica ?? [])],
  issuer_revoked: (it) => ["Revoked issuer ", party(it.issuer)],
  issuer_trusted: (it) => ["Trusted issuer ", party(it.issuer), " for ", several(it.agents)],
  join_token_issued: (it) => `Issued a token for ${counted(it.uses, "worker")} to join`,
  keys_changed: () => "The hub's keys changed",
  labelled: (it) => ["Labelled ", several(it.labels), " by ", code(it.source)],
  lifecycle: (it) => [
    `${capital(words(it.operation))} of sandbox `,
    sandboxName(it.sandbox),
    muted(` by ${it.by ?? "operator"}`),
  ],
  master_key_moved: (it) => ["Moved the master key to ", code(it.to)],
  operator: (it) => [
    it.operator ? named(it.operator.name) : "The command line",
    it.verdict === "deny" ? " was denied " : " asked for ",
    code(`${it.method} ${it.path}`),
  ],
  outcome: (it) => [
    `The task ended as ${words(it.state)}`,
    words(it.code) !== words(it.state) && because(it.code),
    it.usage && muted(` after ${milliseconds(it.usage.wall_us / 1000)}`),
    it.peer && `. Remote receipt: ${it.peer.receipt}`,
  ],
  output: (it) => `Produced artifact ${it.artifact + 1}`,
  partner_admitted: (it) => ["Admitted partner ", party(it.partner), " to ", several(it.agents)],
  partner_revoked: (it) => ["Revoked partner ", party(it.partner)],
  paused: (it) => ["The task waits for its caller", because(words(it.state))],
  push: (it) => ["Notified ", code(it.origin), because(`attempt ${it.attempt}`)],
  refusal: (it) => [
    "Refused ",
    it.caller ? caller(it.caller) : "an unknown caller",
    it.agent && [" at ", named(it.agent)],
    because(it.code),
  ],
  refusals_skipped: (it) => `Refused ${counted(it.count, "more request")}, too fast to log each`,
  restored: () => "Restored from a backup",
  sandbox: (it) => [
    "Got sandbox ",
    sandboxName(it.sandbox),
    ` on the ${it.tier} tier`,
    it.no_boundary && h("strong.bad", ", which is no security boundary here"),
  ],
  secret_removed: (it) => ["Removed secret ", code(it.name)],
  secret_set: (it) => ["Set secret ", code(it.name)],
  setup: (it) => ["The setup of ", named(it.agent), ` ${it.state}`],
  sign_in: (it) => [
    named(it.operator.name),
    it.verdict === "allow" ? ` signed in as ${it.operator.roles.join(", ")}` : " was refused: no role",
  ],
  sign_out: (it) => ["The session of ", named(it.operator.name), " was ended"],
  store_labelled: (it) =>
    it.labels.length
      ? ["Labelled ", code(it.store), " as ", several(it.labels)]
      : ["Cleared the labels of ", code(it.store)],
  submission: (it) => ["Submitted agent ", named(it.agent), " of ", party(it.signer), because(it.state)],
  token_issued: (it) => ["Issued a token to ", caller(it.caller)],
  witness: (it) => ["Witnessed the log ", code(it.origin), because(it.verdict)],
  worker: (it) => ["Worker ", named(it.worker), ` is ${it.state}`],
};

export const KINDS = Object.keys(SENTENCES);

function told(entry) {
  try {
    return SENTENCES[entry.kind](entry);
  } catch {
    // An erased entry has no members, and another version's may have others.
    return entry?.kind ? capital(words(entry.kind)) : "An erased entry";
  }
}

function tone({ entry, verdict }) {
  if (entry?.kind === "alert") return "bad";
  return toneOf(verdict ?? (entry?.kind === "outcome" ? entry.state : ""));
}

/** One line that opens to the entry as it is stored. `lead` comes before it, and `trail` after. */
export function entryLine(row, lead, trail) {
  const { index, hash, entry } = row;
  const toggle = ({ currentTarget: details }) => {
    if (!details.open) return;
    const stored = h("pre.block", { tabindex: 0 }, lines(json(entry)));
    details.lastChild.replaceChildren(h("p.muted", `Entry ${index}, hash `, code(hash)), stored);
  };
  return h(
    "li",
    { key: index, class: tone(row) },
    h(
      "details",
      { on: { toggle } },
      h(
        "summary",
        h("span.lead", lead),
        h("span.told", told(entry), entry?.simulated && [" ", simulated()]),
        h("span.trail", trail),
      ),
      h("div.stored"),
    ),
  );
}
