// Addresses within the console, such as `#/tasks/ID?live=true`.

import { queryString } from "./api.js";

export function address(segments, query) {
  const encoded = segments.map((it) => encodeURIComponent(String(it).toWellFormed()));
  return `#/${encoded.join("/")}${queryString(query)}`;
}

function decoded(segment) {
  try {
    return decodeURIComponent(segment);
  } catch {
    return segment;
  }
}

export function place() {
  const [, route = "", query] = /^#\/([^?]*)\??(.*)$/.exec(location.hash) ?? [];
  const segments = route.split("/").filter(Boolean).map(decoded);
  return { segments, query: Object.fromEntries(new URLSearchParams(query)) };
}

export function go(segments, query) {
  location.hash = address(segments, query);
}

/** Changes the address and leaves the view, and so the focus, as it is. */
export function setQuery(query) {
  const wanted = address(place().segments, query);
  if (wanted !== location.hash) history.pushState(null, "", wanted);
}
