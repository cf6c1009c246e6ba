// The pieces that views are made of.

import { h, lines, svg } from "./dom.js";
import { capital, commandLine, local, relative, sentence, words } from "./format.js";
import { icon } from "./icons.js";
import { may, needs } from "./rights.js";
import { address } from "./router.js";

const TOAST_MS = 6000;
const LONGEST_BLOCK = 100_000;
const TONES = {
  good: "completed approved spent active answered allow passed added",
  bad: "failed rejected revoked expired deny removed undo_unknown",
  warn: "pending ask input_required auth_required unknown financial physical irreversible changed",
  info: "working submitted running sending undoing",
};

export function toast(text) {
  const element = h("div.toast", { popover: "manual" }, text);
  document.getElementById("toasts").replaceChildren(element);
  // As a popover it lies above any dialog.
  element.showPopover();
  setTimeout(() => element.remove(), TOAST_MS);
}

export const link = (segments, label, query) => h("a", { href: address(segments, query) }, label);
export const code = (text) => h("code", String(text));
export const muted = (...text) => h("span.muted", text);
export const badge = (tone, text) => h("span.badge", { class: tone }, text);
export const when = (time) => h("time", { datetime: time, title: local(time) }, relative(time));
export const simulated = () => h("strong.badge.simulated", icon("warn"), "SIMULATED");
export const taskLink = (id) => link(["tasks", id], h("code", { title: id }, shortId(id)));
export const sandboxName = (name) => h("code", { title: name }, shortId(name));
export const shortId = (id) => id.slice(0, 8);

export function toneOf(state) {
  const name = words(state).replaceAll(" ", "_");
  return Object.keys(TONES).find((tone) => TONES[tone].split(" ").includes(name)) ?? "plain";
}

export const status = (state) => badge(toneOf(state), capital(words(state)));

export function chips(all, none = "None") {
  return all.length
    ? h(
        "span.chips",
        all.map((it) => h("code.chip", it)),
      )
    : muted(none);
}

const submitOnce = (event) => event.detail > 1 && event.preventDefault();

/** One that cannot be used can still be reached, and says why. */
export function button(label, click, { kind, right, reason, name } = {}) {
  const why = right && !may(right) ? needs(right) : reason;
  const attributes = {
    type: click || why ? "button" : "submit",
    key: label,
    class: kind,
    title: why,
    "aria-label": name,
    "aria-disabled": why ? "true" : null,
    on: { click: why ? () => toast(why) : (click ?? submitOnce) },
  };
  return h("button.button", attributes, label);
}

export async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    toast("Copied.");
  } catch {
    toast("The browser does not allow copying. Select the text instead.");
  }
}

export function iconButton(name, label, click) {
  const attributes = { type: "button", title: label, "aria-label": label, on: { click } };
  return h("button.icon-button", attributes, icon(name));
}

export const copyable = (text, what) =>
  h(
    "span.copyable",
    code(text),
    iconButton("copy", `Copy the ${what}`, () => copy(text)),
  );

export const command = (...parts) => h("div.command", copyable(commandLine(parts), "command"));

export function block(text, label) {
  const attributes = { tabindex: 0, role: "group", "aria-label": label };
  const shown = h("pre.block", attributes, lines(text.slice(0, LONGEST_BLOCK)));
  if (text.length <= LONGEST_BLOCK) return shown;
  const showAll = ({ currentTarget }) => {
    shown.replaceChildren(lines(text));
    shown.focus();
    currentTarget.closest(".notice").remove();
  };
  const told = `Only the first ${LONGEST_BLOCK} of ${text.length} characters are shown.`;
  return [notice("warn", "There is more", told, button("Show all", showAll)), shown];
}

export function heading(title, { above, beside, about, actions } = {}) {
  return h(
    "header.heading",
    h(
      "div",
      above && h("nav.above", { "aria-label": "Breadcrumb" }, above),
      h("div.titled", h("h1", { tabindex: -1 }, title), beside),
      about && h("p.muted", about),
    ),
    actions && h("div.actions", actions),
  );
}

export function card(title, content, { aside, flush } = {}) {
  return h(
    "section.card",
    { key: title, "aria-label": title },
    title && h("header", h("h2", title), aside),
    h("div", { class: flush ? "flush" : "inside" }, content),
  );
}

/** Pairs of a name and a value. One without a value is left out. */
export function facts(pairs) {
  const given = pairs.filter((pair) => pair && pair[1] != null && pair[1] !== false && pair[1] !== "");
  return h(
    "dl.facts",
    given.map(([name, value]) => h("div", { key: name }, h("dt", name), h("dd", [value]))),
  );
}

/** A column is its title, a function that makes its cell, and perhaps a class. */
export function table(columns, rows, key) {
  const head = columns.map(([title, , kind]) => h("th", { scope: "col", class: kind }, title));
  const cells = (row) => columns.map(([, cell, kind]) => h("td", { class: kind }, [cell(row)]));
  const body = rows.map((row) => h("tr", { key: key(row) }, cells(row)));
  return h("div.scrolls", h("table", h("thead", h("tr", head)), h("tbody", body)));
}

export const empty = (picture, title, text, ...more) =>
  h("div.empty", h("span.picture", icon(picture)), h("h3", title), text && h("p.muted", text), more);

export const forbidden = (right, title) => empty("lock", title, needs(right));

/** The hub writes commands between backticks. */
export const prose = (text) => text.split(/`([^`]+)`/).map((it, at) => (at % 2 ? code(it) : it));

export function notice(tone, title, detail, ...actions) {
  const said =
    detail instanceof Error
      ? [prose(sentence(detail.message)), detail.code && [" ", h("code.muted", `(${detail.code})`)]]
      : detail;
  return h(
    "div.notice",
    { class: tone, role: tone === "bad" ? "alert" : null },
    icon(tone),
    h("div", h("strong", title), said && h("p", said)),
    actions,
  );
}

export const failure = (error, ...actions) =>
  notice("bad", error.status === 404 ? "Not found" : "That did not work", error, ...actions);

export function meter(label, figure, share, warns = true) {
  const tone = !warns || share < 0.8 ? "info" : share < 1 ? "warn" : "bad";
  const percent = Math.round(Math.min(share, 1) * 100);
  const attributes = { class: tone, role: "meter", "aria-label": label, "aria-valuenow": percent };
  return h(
    "div.meter",
    { key: label },
    h("div", h("span", label), muted(figure)),
    svg("svg", attributes, svg("rect", { width: `${percent}%`, height: "100%" })),
  );
}

export function tabs(label, all) {
  const tab = ([title, href, isCurrent]) => h("a", { href, "aria-current": isCurrent && "page" }, title);
  return h("nav.tabs", { "aria-label": label }, all.map(tab));
}

export function pager({ newest, older }) {
  const turn =
    (to) =>
    ({ currentTarget }) => {
      currentTarget.closest("[tabindex]").focus({ preventScroll: true });
      scrollTo(0, 0);
      to();
    };
  return (
    (newest || older) &&
    h(
      "div.pager",
      button("Newest", turn(newest), { reason: !newest && "These are the newest." }),
      button("Older", turn(older), { reason: !older && "There is nothing older." }),
    )
  );
}
