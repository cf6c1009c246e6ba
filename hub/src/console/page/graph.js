// Draws a tree of tasks from the top down, under whoever asked for the first.

import { h, svg } from "./dom.js";
import { brief, capital, cut } from "./format.js";
import { callerName, text } from "./hops.js";
import { PATHS } from "./icons.js";
import { toneOf } from "./widgets.js";

const WIDTH = 244;
const HEAD = 54;
const LINE = 20;
const CALLER = 36;
const GAP = { across: 20, down: 60 };
const PADDING = 20;

const heightOf = (hop) => HEAD + hop.findings.length * LINE + 14;

/** Each leaf has a column, and a parent stands midway over its children. */
function layOut(root) {
  const [boxes, rows] = [[], []];
  let columns = 0;
  const visit = (hop, depth, parent) => {
    const box = { hop, depth, parent };
    boxes.push(box);
    rows[depth] = Math.max(rows[depth] ?? 0, heightOf(hop));
    box.below = hop.calls.map((call) => visit(call, depth + 1, box));
    box.x = box.below.length
      ? (box.below[0].x + box.below.at(-1).x) / 2
      : PADDING + columns++ * (WIDTH + GAP.across);
    return box;
  };
  visit(root, 0, null);
  const top = (depth) =>
    rows.slice(0, depth).reduce((sum, row) => sum + row + GAP.down, PADDING + CALLER + GAP.down);
  for (const box of boxes) box.y = top(box.depth);
  const width = columns * (WIDTH + GAP.across) - GAP.across + 2 * PADDING;
  return { boxes, width, height: top(rows.length) - GAP.down + PADDING };
}

function edge({ hop, parent, x, y }) {
  const [fromX, toX] = [(parent?.x ?? x) + WIDTH / 2, x + WIDTH / 2];
  const fromY = parent ? parent.y + heightOf(parent.hop) : PADDING + CALLER;
  const [bend, label] = [y - GAP.down + 12, cut(hop.edge.title, 30)];
  const width = label.length * 6.2 + 20;
  return svg(
    "g.edge",
    { key: hop.key, class: hop.edge.tone },
    svg("path", { d: `M${fromX} ${fromY}V${bend}H${toX}V${y - 1}m-4-5l4 5 4-5` }),
    svg("rect", { x: toX - width / 2, y: y - 38, width, height: 20, rx: 10 }),
    svg("text.middle", { x: toX, y: y - 24 }, label),
  );
}

function node(box, isChosen, choose) {
  const { hop, x, y, parent, below } = box;
  const keydown = (event) => {
    const peers = parent?.below ?? [];
    const [ArrowLeft, ArrowRight] = [-1, 1].map((by) => peers[peers.indexOf(box) + by]);
    const moves = { ArrowUp: parent, ArrowDown: below[0], ArrowLeft, ArrowRight, Enter: box, " ": box };
    if (!Object.hasOwn(moves, event.key)) return;
    event.preventDefault();
    const wanted = moves[event.key]?.hop.key;
    event.currentTarget.parentNode.querySelector(`[data-key="${wanted}"]`)?.focus();
  };
  const where = hop.isRemote ? `Hub ${brief(text(hop.facts.hub))}` : "This hub";
  const attributes = {
    key: hop.key,
    class: hop.isRemote && "remote",
    transform: `translate(${x} ${y})`,
    tabindex: 0,
    role: "button",
    "aria-pressed": String(isChosen),
    "aria-label": [hop.agent, `hop ${hop.key}`, hop.state, where, ...hop.findings.map((it) => it.title)].join(
      ", ",
    ),
    on: { focus: () => choose(hop.key), click: () => choose(hop.key), keydown },
  };
  const line = ({ tone, title }, at) =>
    svg(
      "g.finding",
      { class: tone, transform: `translate(14 ${HEAD + 9 + at * LINE})` },
      svg("path", { d: PATHS[tone], transform: "scale(.875)" }),
      svg("text", { x: 21, y: 11.5 }, cut(title, 32)),
    );
  // A nested picture clips what is in it, however wide its letters are.
  const clipped = (width, ...content) => svg("svg", { width, height: heightOf(hop) }, content);
  return svg(
    "g.node",
    attributes,
    svg("rect.box", { width: WIDTH, height: heightOf(hop), rx: 9 }),
    clipped(WIDTH - 84, svg("text.name", { x: 14, y: 24 }, cut(hop.agent, 19))),
    svg("line", { x2: WIDTH, y1: HEAD, y2: HEAD }),
    svg("text.state.end", { class: toneOf(hop.state), x: WIDTH - 14, y: 24 }, capital(cut(hop.state, 10))),
    clipped(WIDTH - 8, svg("text.where", { x: 14, y: 42 }, where), hop.findings.map(line)),
  );
}

export function graph(root, chosen, choose) {
  const { boxes, width, height } = layOut(root);
  const caller = svg(
    "svg.caller",
    { x: boxes[0].x, y: PADDING, width: WIDTH, height: CALLER },
    svg("rect", { x: 12, y: 1, width: WIDTH - 24, height: CALLER - 2, rx: 17 }),
    svg("text.middle", { x: WIDTH / 2, y: 23 }, cut(callerName(root.facts), 26)),
  );
  return h(
    "div.graph",
    svg(
      "svg",
      { width, height, role: "group", "aria-label": "Tree of tasks" },
      svg("g", boxes.map(edge)),
      caller,
      svg(
        "g",
        boxes.map((box) => node(box, box.hop.key === chosen, choose)),
      ),
    ),
  );
}
