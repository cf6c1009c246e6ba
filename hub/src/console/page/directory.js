// The names by which the operator knows partners and issuers.

import { get } from "./api.js";
import { h } from "./dom.js";
import { brief, capital } from "./format.js";
import { link, muted } from "./widgets.js";

const FRESH_MS = 30_000;

let known = new Map();
let read = -Infinity;

export async function listParties(signal) {
  const lists = ["/v1/partners", "/v1/issuers"].map((target) => get(target, {}, signal));
  const [partners, issuers] = await Promise.all(lists);
  known = new Map([...issuers, ...partners].map((it) => [it.did, it]));
  read = performance.now();
  return { partners, issuers };
}

/** Waits for both. A DID serves where a name cannot be had. */
export async function withNames(signal, loading) {
  const naming = performance.now() - read > FRESH_MS && listParties(signal).catch(() => {});
  return (await Promise.all([loading, naming]))[0];
}

export const parties = () => [...known.values()];
export const nameOf = (did) => known.get(did)?.name || brief(String(did));

export function party(did) {
  if (!did) return muted("—");
  const name = h("bdi", { title: did }, nameOf(did));
  if (known.has(did)) return link(["partners", did], name);
  return ["operator", "anonymous"].includes(did) ? muted(capital(did)) : name;
}
