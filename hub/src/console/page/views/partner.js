// One partner or issuer: its terms, use, credentials and attestation.

import { get, path, post } from "../api.js";
import { h, patch } from "../dom.js";
import { brief, bytes, capital, cost, local, milliseconds, number, words } from "../format.js";
import { ask } from "../forms.js";
import { icon } from "../icons.js";
import { live } from "../live.js";
import { may } from "../rights.js";
import {
  badge,
  button,
  card,
  chips,
  code,
  command,
  copyable,
  empty,
  facts,
  heading,
  link,
  meter,
  muted,
  notice,
  simulated,
  status,
  table,
  when,
} from "../widgets.js";
import { admit, revoke, standing, standingBadge } from "./terms.js";

const TONES = { passed: "good", failed: "bad", unproven: "plain" };
const UNITS = {
  bytes_out: bytes,
  cpu: (us) => milliseconds(us / 1000),
  cost: (billionths) => cost(billionths / 1e9),
};

const USAGE = [
  ["Agent", (it) => link(["agents", it.agent], it.agent)],
  ["Tasks", ({ used }) => number(used.tasks), "figure"],
  ["Actions", ({ used }) => number(used.actions), "figure"],
  ["CPU", ({ used }) => milliseconds(used.cpu_us / 1000), "figure"],
  ["Sent", ({ used }) => bytes(used.bytes_out), "figure"],
  ["Received", ({ used }) => bytes(used.bytes_in), "figure"],
  ["Tokens", ({ used }) => number(used.tokens_in + used.tokens_out), "figure"],
  ["Cost", ({ used }) => cost(used.cost), "figure"],
];

function share({ of, limit, used, most, resets }) {
  const unit = UNITS[of] ?? number;
  const figure = [`${unit(used)} of ${unit(most)}`, resets && [", resets ", when(resets)]];
  return meter(`${capital(words(of))} (${limit})`, figure, used / Math.max(most, 1));
}

function appraisal(it, isOpen) {
  // A test root vouches for whatever it is shown, so its passes are not drawn as proof.
  const tone = (result) => (it.simulated && result === "passed" ? "warn" : TONES[result]);
  const check = ({ check, result, reasons }) =>
    h(
      "li",
      { class: tone(result) },
      icon(tone(result)),
      h("span", check, reasons.length > 0 && [" ", chips(reasons)]),
      h("strong", capital(result), it.simulated && result === "passed" && " (simulated)"),
    );
  return h(
    "details.appraisal",
    { key: it.index, open: isOpen },
    h(
      "summary",
      it.accepted ? badge(it.simulated ? "plain" : "good", "Accepted") : badge("bad", "Rejected"),
      it.simulated && simulated(),
      code(it.platform),
      it.agent && muted("for ", it.agent),
      it.time && h("span.muted.last", local(it.time)),
    ),
    h(
      "div.stack.tight",
      it.simulated &&
        notice(
          "warn",
          "SIMULATED: this proves nothing",
          "The evidence came from no real hardware. The policy accepts it because it names the test root.",
        ),
      facts([
        ["Measurement", it.measurement && code(it.measurement)],
        ["Covers", it.measured],
        ["Also trusting", it.trusting],
      ]),
      h("ul.checks", it.checks.map(check)),
      !it.accepted &&
        h("p.muted", "An unproven check raised no objection, but the verifier may have stopped before it."),
    ),
  );
}

function credentials({ credentials, terms }, refresh) {
  const withdraw = (id) => () =>
    ask({
      title: "Revoke this credential?",
      verb: "Revoke",
      danger: true,
      content: [
        h("p.subject", code(id)),
        h("p", "It stops working, with all that were delegated from it. The partner's others go on."),
        command("credential", "revoke", id),
      ],
      run: () => post("/v1/credentials/revoke", { id }),
      then: refresh,
    });
  const state = (it) =>
    standing({ ...it, revoked: it.revoked ?? terms.revoked }).replace("expiring", "active");
  return table(
    [
      ["Credential", (it) => code(it.id), "wide"],
      ["Standing", (it) => status(state(it))],
      ["Task budget", (it) => it.budget ?? muted("No limit"), "whole"],
      ["Expires", (it) => when(it.expires), "whole"],
      [
        h("span.unseen", "Actions"),
        (it) =>
          state(it) === "active" &&
          button("Revoke", withdraw(it.id), {
            kind: "small",
            right: "administer",
            name: `Revoke credential ${it.id}`,
          }),
        "figure",
      ],
    ],
    credentials,
    (it) => it.id,
  );
}

function warning(terms) {
  switch (standing(terms)) {
    case "revoked":
      return notice("bad", "Revoked", ["Every call has been refused since ", local(terms.revoked), "."]);
    case "expired":
      return notice("bad", "Expired", ["Every call has been refused since ", local(terms.expires), "."]);
    case "expiring":
      return notice("warn", ["Expires ", when(terms.expires)], "Renew it to keep its calls working.");
    default:
      return null;
  }
}

export function partner({ signal, id, query }) {
  const above = () => link(["partners"], "Partners");
  const head = h("div", heading(brief(id), { above: above() }));
  let latest;

  function render(all) {
    const { role, terms, shares, usage, appraisals } = all;
    const right = "administer";
    patch(
      head,
      heading(terms.name || brief(terms.did), {
        above: above(),
        beside: [standingBadge(terms), role === "issuer" && badge("plain", "Issuer")],
        actions: [
          button("Renew", () => admit(signal, role, terms, region.refresh), { right }),
          !terms.revoked &&
            button(`Revoke ${role}`, () => revoke(role, terms, region.refresh), { kind: "danger", right }),
        ],
      }),
    );
    const query = { partner: terms.did };
    const aside = h(
      "span.actions",
      link(["tasks"], "Its tasks", query),
      may("audit") && link(["log"], "Its log", query),
    );
    const unattested = () =>
      empty("lock", "No evidence yet", "Once it attests, each check of its evidence is shown here.");
    const checked = appraisals.map((it, at) => appraisal(it, at === 0 && it.index !== latest));
    latest = appraisals[0]?.index;
    return [
      h("div.slot", warning(terms)),
      h(
        "div.halves",
        card(
          "Terms",
          facts([
            ["DID", copyable(terms.did, "DID")],
            ["Agents", chips(terms.agents)],
            ["Attestation policy", terms.attestation ? code(terms.attestation) : muted("None")],
            ["Delegation depth", terms.depth],
            terms.submits.length > 0 && ["May submit", chips(terms.submits)],
            ["Admitted", local(terms.admitted)],
            ["Expires", local(terms.expires)],
          ]),
          { aside },
        ),
        card(
          "Quota and budget",
          shares.length ? shares.map(share) : h("p.muted", "It has no quota and no budget."),
        ),
      ),
      card("Attestation", appraisals.length ? checked : unattested(), { flush: true }),
      card(
        "Use in the last 30 days",
        usage.length ? table(USAGE, usage, (it) => it.agent) : empty("tasks", "No tasks in this period"),
        { flush: true },
      ),
      all.credentials.length > 0 && card("Credentials", credentials(all, region.refresh), { flush: true }),
    ];
  }

  const load = () => get(path`/v1/partners/${id}/standing`, { role: query.role }, signal);
  const region = live(signal, { load, render, every: 5000 });
  return [head, region.element];
}
