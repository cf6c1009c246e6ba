// Requests to the hub.

const TOKEN = "lazaret-token";

export class Refusal extends Error {
  constructor(status, code, message) {
    super(message);
    Object.assign(this, { status, code });
  }
}

/** Says `changed` when the hub no longer knows the session, or another tab has replaced it. */
export const sessionEvents = new EventTarget();

addEventListener("storage", ({ key }) => {
  if (key === TOKEN || key === null) sessionEvents.dispatchEvent(new Event("changed"));
});

export const hasToken = () => localStorage.getItem(TOKEN) !== null;
export const keepToken = (token) => localStorage.setItem(TOKEN, token);
export const dropToken = () => localStorage.removeItem(TOKEN);

/** A template for paths, in which each value stays within its own segment. */
export function path(parts, ...values) {
  if (values.some((value) => /^\.{0,2}$/.test(value))) {
    throw new Refusal(404, "not_found", "nothing has that name");
  }
  return String.raw(parts, ...values.map(encodeURIComponent));
}

export function queryString(query = {}) {
  const given = Object.entries(query).filter(([, it]) => it != null && it !== "" && it !== false);
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

const unreachable = () => new Refusal(0, "unreachable", "the hub does not answer; check that it is running");

export async function request(method, target, { query, body, signal } = {}) {
  const headers = { "lazaret-csrf": localStorage.getItem(TOKEN) ?? "" };
  if (body !== undefined) headers["content-type"] = "application/json";
  const options = { method, headers, signal, body: JSON.stringify(body) };
  const response = await fetch(target + queryString(query), options).catch((error) => {
    throw signal?.aborted ? error : unreachable();
  });
  if (response.ok) return response;

  const error = (await response.json().catch(() => null))?.error;
  const code = error?.details?.[0]?.metadata?.code;
  if (code === "not_signed_in") sessionEvents.dispatchEvent(new Event("changed"));
  const message = error?.message ?? `the hub answered with status ${response.status}`;
  throw new Refusal(response.status, code, message);
}

const read = async (...asked) => (await request(...asked)).json();

export const get = (target, query, signal) => read("GET", target, { query, signal });

/** Numbers that JavaScript would round or respell are kept as they were written, for showing. */
export async function getVerbatim(target, signal) {
  const keep = (_, value, { source } = {}) =>
    typeof value === "number" && source && source !== String(value) ? JSON.rawJSON(source) : value;
  return JSON.parse(await (await request("GET", target, { signal })).text(), keep);
}

export const post = (target, body = {}) => read("POST", target, { body });
export const remove = (target) => read("DELETE", target);

/** The data of each server-sent event. `EventSource` cannot send the session's header. */
export async function* events(method, target, options) {
  const { body } = await request(method, target, options);
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ;) {
    const { done, value } = await reader.read().catch((error) => {
      throw options.signal.aborted ? error : unreachable();
    });
    if (done) return;
    const all = value.split("\n");
    all[0] = rest + all[0];
    rest = all.pop();
    for (const line of all) if (line.startsWith("data:")) yield JSON.parse(line.slice(5));
  }
}
