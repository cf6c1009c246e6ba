// Who is admitted: partners, and the issuers whose credentials count.

import { listParties } from "../directory.js";
import { h } from "../dom.js";
import { brief, counted } from "../format.js";
import { live } from "../live.js";
import {
  button,
  card,
  chips,
  code,
  command,
  empty,
  heading,
  link,
  muted,
  notice,
  table,
  when,
} from "../widgets.js";
import { admit, standing, standingBadge } from "./terms.js";

const ORDER = ["expiring", "active", "expired", "revoked"];

const columns = (query) => [
  [
    "Name",
    (it) => [
      link(["partners", it.did], h("bdi.strong", it.name || brief(it.did)), query),
      it.name && h("small.muted", h("code", { title: it.did }, brief(it.did))),
    ],
    "wide",
  ],
  ["Standing", standingBadge],
  ["Agents", (it) => chips(it.agents)],
  ["Attestation", (it) => (it.attestation ? code(it.attestation) : muted("None"))],
  ["Quota", (it) => it.quota ?? muted("No limit"), "whole"],
  ["Expires", (it) => (it.revoked ? muted("—") : when(it.expires)), "whole"],
];

function listing(all, query) {
  const rank = (it) => ORDER.indexOf(standing(it));
  const sorted = all.toSorted(
    (a, b) => rank(a) - rank(b) || (a.name ?? a.did).localeCompare(b.name ?? b.did),
  );
  return table(columns(query), sorted, (it) => it.did);
}

export function partners({ signal }) {
  const opens = (role) => () => admit(signal, role, null, region.refresh);

  function render({ partners, issuers }) {
    const soon = [...partners, ...issuers].filter((it) => standing(it) === "expiring").length;
    const trust = button("Trust an issuer", opens("issuer"), { right: "administer" });
    const noPartner = () =>
      empty(
        "partners",
        "No partners yet",
        "A partner sends you its DID. You admit it to some agents, and send back the credential.",
        command("partner", "admit", "DID", "--agent", "NAME"),
      );
    const noIssuer = () =>
      empty(
        "partners",
        "Only this hub's own credentials count",
        "Trust an issuer to admit whoever holds a credential from it.",
      );
    return [
      soon > 0 &&
        notice(
          "warn",
          `${counted(soon, "admission expires", "admissions expire")} within a week`,
          "Calls are refused from then on. Open one to renew it.",
        ),
      card("Partners", partners.length ? listing(partners) : noPartner(), { flush: true }),
      card("Trusted issuers", issuers.length ? listing(issuers, { role: "issuer" }) : noIssuer(), {
        flush: true,
        aside: trust,
      }),
    ];
  }

  const region = live(signal, { load: () => listParties(signal), render, every: 3000 });
  const actions = button("Admit a partner", opens("partner"), { kind: "primary", right: "administer" });
  return [
    heading("Partners", { about: "Who may call your agents, and on what terms.", actions }),
    region.element,
  ];
}
