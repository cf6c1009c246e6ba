// Forms and dialogs. None navigates: the page's policy forbids that.

import { h, patch } from "./dom.js";
import { button, failure } from "./widgets.js";

let serial = 0;

export function field(label, control, hint) {
  control.id = `field-${++serial}`;
  if (hint) control.setAttribute("aria-describedby", `${control.id}-hint`);
  return h(
    "div.field",
    h("label", { for: control.id }, label),
    control,
    hint && h("small.muted", { id: `${control.id}-hint` }, hint),
  );
}

export const input = (name, attributes) =>
  h("input", { name, autocomplete: "off", spellcheck: "false", ...attributes });

/** An option is a value, or a value and its label. */
export function select(name, options, chosen) {
  const pairs = options.map((it) => (Array.isArray(it) ? it : [it, it]));
  if (chosen && !pairs.some(([value]) => value === chosen)) pairs.push([chosen, chosen]);
  const option = ([value, label]) => h("option", { value, selected: value === chosen }, label);
  return h("select", { name }, pairs.map(option));
}

export const checkbox = (name, label, checked, value = "true") =>
  h("label.checkbox", h("input", { type: "checkbox", name, value, checked }), h("span", label));

export function form(selector, submit, ...children) {
  const on = {
    submit(event) {
      event.preventDefault();
      submit(new FormData(event.currentTarget));
    },
  };
  return h(selector, { on }, children);
}

export function closeDialogs() {
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
}

function open(title, content) {
  const on = { close: () => dialog.remove() };
  const dialog = h("dialog", { "aria-label": title, on }, h("h2", title), content);
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

export function tell(title, content, ...actions) {
  const done = button("Done", () => dialog.close(), { kind: "primary" });
  const dialog = open(title, h("div.stack", content, h("footer", actions, done)));
}

/** Stays open, and says why, if `run` fails. `then` gets its result once the dialog has closed. */
export function ask({ title, content, verb, danger, run, then }) {
  const trouble = h("div.slot");
  const cancel = button("Cancel", () => dialog.close());
  const submit = async (data) => {
    if (dialog.ariaBusy) return;
    dialog.ariaBusy = "true";
    try {
      const result = await run(data);
      dialog.close();
      then?.(result);
    } catch (error) {
      patch(trouble, failure(error));
      trouble.scrollIntoView({ block: "nearest" });
    }
    dialog.ariaBusy = null;
  };
  const footer = h("footer", cancel, button(verb, null, { kind: danger ? "danger solid" : "primary" }));
  const dialog = open(title, form("form.stack", submit, content, trouble, footer));
  if (danger) cancel.focus();
}
