// What the log and the receipts show of each hop in a tree of tasks.
//
// Only what this hub has checked itself is `good`. A receipt proves what another hub says, and not
// that it is so. That hub also chooses the facts in it, so none is assumed to have the right type.

import { nameOf } from "./directory.js";
import { counted, words } from "./format.js";

const ATTESTERS = { guest_appraisal: "VM", agent_appraisal: "Remote agent" };

export const list = (value) => (Array.isArray(value) ? value.filter((it) => it != null) : []);
export const text = (value) => (typeof value === "string" ? value : (JSON.stringify(value) ?? ""));

function finding(tone, title, detail, values = {}) {
  const given = Object.entries(values).filter(([, value]) => value);
  return { tone, title, detail, values: given.map(([name, value]) => [name, text(value)]) };
}

function admission({ caller, credential, provider, delegations }) {
  const [kind, subject] = [text(caller?.kind), text(caller?.subject)];
  if (kind === "operator") return finding("plain", "Run by the operator", "It needs no credential.");
  if (kind === "anonymous") return finding("warn", "Anonymous caller", "The agent is public.");
  if (kind === "agent") {
    return finding("plain", "Called on the same hub", "It has no more rights than the task above it.");
  }
  if (credential) {
    const passes = list(delegations).length;
    const chain = passes > 0 && `It was passed on ${counted(passes, "time")}.`;
    return finding("good", "Credential verified", chain, { Caller: subject, Credential: credential });
  }
  if (provider) return finding("good", "Identity verified", null, { Caller: subject, Provider: provider });
  return finding("plain", "No credential recorded", null, { Caller: `${kind} ${subject}` });
}

function sandbox({ tier, hypervisor, image, no_boundary }) {
  const ran = { Hypervisor: hypervisor, Image: image };
  return no_boundary
    ? finding("bad", `No security boundary (${text(tier)})`, text(no_boundary), ran)
    : finding("plain", `Ran on the ${text(tier)} tier`, null, ran);
}

function appraisal({ kind, verdict, platform, measurement, measured, trusting, simulated }) {
  const whose = Object.hasOwn(ATTESTERS, text(kind)) ? ATTESTERS[kind] : "Caller";
  const about = { Platform: platform, Measured: measurement, Covers: measured, Trusting: trusting };
  if (verdict !== "accept") return finding("bad", `${whose} failed attestation`, null, about);
  return simulated
    ? finding("warn", "SIMULATED attestation", `${whose} attested on no real hardware.`, about)
    : finding("good", `${whose} attested`, null, about);
}

function receipt({ receipt, hub, why }) {
  if (receipt === "verified") {
    return finding("good", "Receipt verified", "The other hub has signed for what it did.", { Signer: hub });
  }
  return receipt === "invalid"
    ? finding("bad", "FALSE RECEIPT", "It does not bear out what was sent and received.", {
        From: hub,
        Why: why,
      })
    : finding("warn", "NO RECEIPT", "Nothing shows what the remote agent did.", { Why: why });
}

function acknowledgment(isGiven) {
  return isGiven === true
    ? finding("good", "Receipt acknowledged", "The hub that asked has signed that it agrees.")
    : finding("warn", "Receipt not acknowledged", "The hub that asked has not signed for one.");
}

function findings({ facts, summary }) {
  const appraisals = list(facts.appraisals).map(appraisal);
  const isUnsaid = facts.simulated && !list(facts.appraisals).some((it) => it.simulated);
  return [
    admission(facts),
    ...appraisals,
    !appraisals.length && facts.caller?.kind !== "agent" && finding("plain", "No attestation"),
    isUnsaid && finding("warn", "Rests on SIMULATED evidence", "That came from no real hardware."),
    ...new Map(
      list(facts.sandboxes)
        .map(sandbox)
        .map((it) => [it.title + it.detail, it]),
    ).values(),
    facts.peer && receipt(facts.peer),
    facts.acknowledged !== undefined && acknowledgment(facts.acknowledged),
    summary.denied > 0 && finding("warn", `${counted(summary.denied, "action")} denied`),
  ].filter(Boolean);
}

const hearsay = (it) => (it.tone === "good" ? { ...it, tone: "info", title: `${it.title}, it says` } : it);

/** The tree with each hop's `findings`, and the `edge` that leads to it. */
export function readTree(node, above = null, key = "1") {
  const { facts, summary } = node;
  const crosses = Boolean(above && (above.facts.peer || above.facts.hub !== facts.hub));
  const isRemote = crosses || Boolean(above?.isRemote);
  const hop = {
    key,
    facts,
    summary,
    isRemote,
    agent: text(facts.agent),
    state: facts.state ? words(text(facts.state)) : "not ended",
    findings: isRemote ? findings(node).map(hearsay) : findings(node),
    edge: above ? finding("plain", "Same hub") : admission(facts),
  };
  if (crosses) {
    const given = receipt(above.facts.peer ?? {});
    hop.edge = above.isRemote ? hearsay(given) : given;
  }
  hop.calls = node.calls.map((call, at) => readTree(call, hop, `${key}.${at + 1}`));
  return hop;
}

export function callerName({ caller, partner }) {
  if (caller?.kind === "operator") return "The operator";
  if (caller?.kind === "anonymous") return "Anonymous";
  return nameOf(caller?.kind === "did" && partner === caller.subject ? partner : text(caller?.subject));
}
