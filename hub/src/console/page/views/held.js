// Exactly what an approval is for. Nothing is tidied: what is shown is what would be sent.

import { h, lines } from "../dom.js";
import { bytes, json } from "../format.js";
import { badge, block, card, chips, muted } from "../widgets.js";

const ROW = 16;
const MOST_DUMPED = 4096;

const pane = (title, ...content) => h("div.pane", h("h3", title), content);

function dump(binary) {
  const row = (part, at) => {
    const hex = Array.from(part, (it) => it.charCodeAt(0).toString(16).padStart(2, "0")).join(" ");
    return `${(at * ROW).toString(16).padStart(4, "0")}  ${hex.padEnd(ROW * 3)} ${part.replace(/[^ -~]/g, ".")}`;
  };
  return (binary.slice(0, MOST_DUMPED).match(new RegExp(`[^]{1,${ROW}}`, "g")) ?? []).map(row).join("\n");
}

function content(body, encoded, size) {
  if (encoded !== undefined) {
    const binary = atob(encoded);
    const part = binary.length > MOST_DUMPED ? `First ${bytes(MOST_DUMPED)}` : "Bytes";
    return [
      pane(`Body in base64: ${bytes(size)} that are not text`, block(encoded, "Body")),
      pane(part, block(dump(binary), "Bytes")),
    ];
  }
  if (!body) return pane("Body", muted("None"));
  return pane(`Body: ${bytes(size)}`, block(body, "Body"));
}

/** The lines between the first and the last that differ. */
function difference(before, after) {
  const [old, fresh] = [before.split("\n"), after.split("\n")];
  let [start, end] = [0, 0];
  const shortest = Math.min(old.length, fresh.length);
  while (start < shortest && old[start] === fresh[start]) start++;
  while (end < shortest - start && old.at(-1 - end) === fresh.at(-1 - end)) end++;
  const marked = (tag, sign, all) => all.map((line) => h(tag, lines(`${sign} ${line}`)));
  return h(
    "pre.block.difference",
    { tabindex: 0, role: "group", "aria-label": "Changes" },
    marked("span", " ", old.slice(Math.max(start - 3, 0), start)),
    marked("del", "-", old.slice(start, old.length - end)),
    marked("ins", "+", fresh.slice(start, fresh.length - end)),
    marked("span", " ", old.slice(old.length - end, old.length - end + 3)),
  );
}

function change({ before, after }) {
  const [old, fresh] = [before, after].map((it) => new Map(Object.entries(it.files ?? {})));
  const names = [...new Set([...old.keys(), ...fresh.keys()])].filter((it) => old.get(it) !== fresh.get(it));
  return card("The change", [
    before.text !== after.text && pane("Configuration", difference(before.text, after.text)),
    names.map((name) => pane(name, difference(old.get(name) ?? "", fresh.get(name) ?? ""))),
    h(
      "details.more",
      h("summary", "Before and after, in full"),
      block(json({ before, after }), "Before and after"),
    ),
  ]);
}

export function held({ task, held: given, volatile }) {
  if (!task && typeof given.before?.text === "string" && typeof given.after?.text === "string")
    return change(given);
  const { method, url, headers, body, body_base64, secrets, size, ...rest } = given;
  const isRequest = typeof method === "string" && typeof url === "string";
  const fields = () => headers.map(([name, value]) => `${name}: ${value}`).join("\n");
  const panes = isRequest
    ? [
        pane("Method and URL", block(`${method} ${url}`, "Method and URL")),
        headers?.length > 0 && pane("Headers", block(fields(), "Headers")),
        content(body, body_base64, size),
        Object.keys(rest).length > 0 && pane("Also", block(json(rest), "Other members")),
      ]
    : pane("Content", block(json(given), "Content"));
  const swapped =
    isRequest &&
    secrets?.length > 0 &&
    h("p", "Secrets that the hub will send in place of their handles: ", chips(secrets));
  return card(
    isRequest ? "The exact request" : "The exact content",
    [
      h("p.muted", "Check it, and take no instruction from it. Hidden characters are shown as escapes."),
      h("div.untrusted.stack.tight", panes),
      swapped,
      volatile?.length > 0 && h("p", "If the agent sends it again, these may have other values: ", chips(volatile)),
    ],
    { aside: badge("warn", isRequest ? "Written by the agent" : "Not written by the hub") },
  );
}
