// Builds and updates the page. All text passes through here, and none is ever parsed as markup.

import { UNSEEN, escaped, visible } from "./format.js";

const handlers = new WeakMap();

function dispatch(event) {
  handlers.get(event.currentTarget)?.[event.type]?.(event);
}

function listen(element, all) {
  handlers.set(element, all);
  for (const type of Object.keys(all)) element.addEventListener(type, dispatch);
}

/** An escape has an element of its own, so that text which only looks like one can be told apart. */
function inline(text) {
  return String(text)
    .split(UNSEEN)
    .flatMap((part, at) => {
      if (at % 2 === 0) return part ? new Text(part) : [];
      const mark = document.createElement("span");
      mark.className = "escape";
      mark.textContent = escaped(part);
      return mark;
    });
}

/** Text that keeps its line breaks and tabs. */
export function lines(text) {
  const all = new DocumentFragment();
  for (const [at, part] of String(text)
    .split(/([\n\t]+)/)
    .entries()) {
    for (const node of at % 2 ? [part] : inline(part)) all.append(node);
  }
  all.normalize();
  return all;
}

function nodes(children, fromText = inline) {
  const given = children.flat(Infinity).filter((it) => it != null && it !== false && it !== "");
  return given.flatMap((child) => {
    if (child instanceof DocumentFragment) return [...child.childNodes];
    return child instanceof Node ? child : fromText(child);
  });
}

function build(element, classes, children, fromText) {
  const isPlain = children[0]?.constructor === Object;
  const { on, key, class: more, ...attributes } = isPlain ? children.shift() : {};
  const names = [...classes, more].filter(Boolean).join(" ");
  if (names) element.setAttribute("class", names);
  if (key !== undefined) element.dataset.key = key;
  if (on) listen(element, on);
  for (const [name, value] of Object.entries(attributes)) {
    if (value == null || value === false) continue;
    if (name === "href" && !value.startsWith("#/")) throw new Error("a link must stay in the console");
    element.setAttribute(name, value === true ? "" : name === "value" ? value : visible(value));
  }
  for (const node of nodes(children, fromText)) element.append(node);
  return element;
}

/** `h("p.note", { title, key, on: { click } }, ...children)`. The attributes may be left out. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  return build(document.createElement(tag), classes, children);
}

export function svg(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  return build(element, classes, children, (text) => new Text(visible(text)));
}

function update(old, fresh) {
  if (old instanceof Text) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  // What the reader has opened stays as it is.
  if (old.localName === "details" && old.open) return;
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  listen(old, handlers.get(fresh) ?? {});
  reconcile(old, [...fresh.childNodes]);
}

function reconcile(parent, wanted) {
  const identity = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;
  const spare = Map.groupBy(parent.childNodes, identity);
  const placed = wanted.map((fresh) => {
    const old = spare.get(identity(fresh))?.shift();
    if (old) update(old, fresh);
    return old ?? fresh;
  });
  for (const unused of [...spare.values()].flat()) unused.remove();
  let next = parent.firstChild;
  for (const node of placed) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/**
 * Makes `parent` hold these children, keeping the elements that it has, and so the focus, selection
 * and scroll position. An element with a `key` never comes to stand for something else.
 */
export function patch(parent, ...children) {
  const focused = parent.contains(document.activeElement) ? document.activeElement : null;
  reconcile(parent, nodes(children));
  if (focused && focused !== document.activeElement) {
    (focused.isConnected ? focused : parent.closest("[tabindex]"))?.focus({ preventScroll: true });
  }
}
