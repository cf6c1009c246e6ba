// Admitting and revoking a partner or an issuer.

import { get, post, request } from "../api.js";
import { h, patch } from "../dom.js";
import { secondsUntil, sentence } from "../format.js";
import { ask, checkbox, field, input, select, tell } from "../forms.js";
import { badge, block, button, code, command, copy, status, toast } from "../widgets.js";

const DAY = 86400;
export const EXPIRES_SOON = 7 * DAY;

const ROLES = {
  partner: { route: "/v1/partners", verb: "Admit", title: "Admit a partner", words: ["partner", "admit"] },
  issuer: { route: "/v1/issuers", verb: "Trust", title: "Trust an issuer", words: ["issuer", "trust"] },
};

export function standing({ revoked, expires }) {
  const left = secondsUntil(expires);
  return revoked ? "revoked" : left <= 0 ? "expired" : left < EXPIRES_SOON ? "expiring" : "active";
}

export const standingBadge = (terms) =>
  standing(terms) === "expiring" ? badge("warn", "Expires soon") : status(standing(terms));

function termsOf(data, old) {
  const [did, name, attestation, quota] = ["did", "name", "attestation", "quota"].map((it) =>
    data.get(it).trim(),
  );
  return {
    did,
    name: name || null,
    agents: data.getAll("agent"),
    attestation: attestation || null,
    drop_attestation: Boolean(old?.attestation) && !attestation,
    quota: quota || null,
    drop_quota: Boolean(old?.quota) && !quota,
    expires_in: Number(data.get("days")) * DAY,
  };
}

function equivalent(role, terms) {
  const option = (name, value) => (value ? [`--${name}`, value] : []);
  return command(
    ROLES[role].words,
    terms.did || "DID",
    "--agent",
    terms.agents.length ? terms.agents : "NAME",
    option("name", terms.name),
    option("expires", `${terms.expires_in / DAY}d`),
    option("attestation", terms.attestation),
    option("quota", terms.quota),
    terms.drop_attestation ? "--no-attestation" : [],
    terms.drop_quota ? "--no-quota" : [],
  );
}

function showCredential(credential) {
  const download = () => {
    const href = URL.createObjectURL(new Blob([credential], { type: "application/json" }));
    Object.assign(document.createElement("a"), { href, download: "credential.json" }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  };
  const told =
    "Send this credential to the partner. It works only with their key, and the console cannot show it again.";
  tell(
    "The partner is admitted",
    [h("p", told), block(credential, "Credential")],
    button("Copy", () => copy(credential)),
    button("Download", download),
  );
}

/** With `old` terms, it replaces them. */
export async function admit(signal, role, old, then) {
  const offer = await get("/v1/agents", {}, signal).catch((error) => {
    if (!signal.aborted) toast(sentence(error.message));
  });
  if (!offer || document.querySelector("dialog[open]")) return;
  const { route, verb, title } = ROLES[role];
  const names = [...new Set([...offer.agents.map((it) => it.name), ...(old?.agents ?? [])])];
  const hint = h("div.slot", equivalent(role, { ...old, agents: old?.agents ?? [], expires_in: 30 * DAY }));
  const on = {
    input: ({ target }) => patch(hint, equivalent(role, termsOf(new FormData(target.form), old))),
  };
  const whose =
    role === "partner"
      ? ["The partner gets one from ", code("lazaret id new"), "."]
      : "Whoever holds a credential from it is admitted, within these terms.";

  ask({
    title: old ? "Renew or change the terms" : title,
    verb: old ? "Renew" : verb,
    content: h(
      "div.stack",
      { on },
      field(
        "DID",
        input("did", {
          required: true,
          pattern: "\\s*did:.+",
          placeholder: "did:key:z6Mk…",
          value: old?.did,
          readonly: Boolean(old),
        }),
        whose,
      ),
      h(
        "div.pair",
        field("Name", input("name", { value: old?.name, placeholder: "Optional" })),
        field(
          "Expires in days",
          input("days", { type: "number", min: 1, max: 3650, value: 30, required: true }),
        ),
      ),
      h(
        "fieldset",
        h("legend", "Agents that it may call"),
        h(
          "div.choices",
          names.map((name) => checkbox("agent", name, old?.agents.includes(name), name)),
        ),
      ),
      h(
        "div.pair",
        field(
          "Attestation policy",
          select("attestation", [["", "None"], ...offer.attestation], old?.attestation),
          "Beside any agent's own.",
        ),
        field(
          "Quota",
          input("quota", { value: old?.quota, placeholder: "No limit" }),
          "Tasks in a period: 1000/d, 20/15m.",
        ),
      ),
      hint,
    ),
    async run(data) {
      const terms = termsOf(data, old);
      if (role === "issuer") return post(route, terms);
      // As text, since it is signed.
      return (await request("POST", route, { body: { terms } })).text();
    },
    then(result) {
      if (role === "partner") showCredential(result);
      else toast("The issuer is trusted.");
      then();
    },
  });
}

export function revoke(role, { did, name }, then) {
  ask({
    title: `Revoke this ${role}?`,
    verb: "Revoke",
    danger: true,
    content: [
      h("p.subject", name && h("bdi.strong", name), code(did)),
      h(
        "p",
        "Its credentials and tokens stop working at once. Its waiting tasks are canceled, and its sandboxes are removed with their checkpoints.",
      ),
      command(role, "revoke", did),
    ],
    run: () => post(`${ROLES[role].route}/revoke`, did),
    then() {
      toast(`The ${role} is revoked.`);
      then();
    },
  });
}
