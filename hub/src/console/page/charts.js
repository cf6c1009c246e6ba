// A chart of values over time. The legend gives those under the pointer, or the arrow keys.

import { h, patch, svg } from "./dom.js";
import { clock, number } from "./format.js";

const HEIGHT = 168;
const MARGIN = { top: 10, right: 6, bottom: 24, left: 50 };
const TIME_MARKS = 5;

/** A round step, of which at most four reach `most`. */
function stepFor(most) {
  const power = 10 ** Math.floor(Math.log10(Math.max(most / 4, 1)));
  return [1, 2, 5, 10].map((it) => it * power).find((step) => step * 4 >= most);
}

function bars(series, points, { x, y, slot }) {
  const width = Math.max(slot - 2, 1);
  return points.flatMap((point, at) => {
    let below = 0;
    return series
      .filter((it) => point[it.name])
      .map(({ name, colour }) => {
        const [base, top] = [y(below), y((below += point[name]))];
        return svg("rect.bar", { class: colour, x: x(at) - width / 2, y: top, width, height: base - top });
      });
  });
}

/** A gap in the data is a gap in the line, and a point on its own is a dot. */
function curves(series, points, { x, y }) {
  return series.toReversed().map(({ name, colour, dashed }) => {
    const piece = (point, at) => {
      if (point[name] == null) return "";
      const to = `${x(at)} ${y(point[name])}`;
      if (points[at - 1]?.[name] != null) return `L${to}`;
      return points[at + 1]?.[name] != null ? `M${to}` : `M${to}m-1 0a1 1 0 1 0 2 0a1 1 0 1 0-2 0`;
    };
    return svg("path.curve", { class: dashed ? `${colour} dashed` : colour, d: points.map(piece).join("") });
  });
}

/** Each of `series` names a member of the points. `summary` says what the legend gives at rest. */
export function chart(signal, { title, series, stacked, format = number, summary }) {
  const [legend, canvas] = [h("div.legend"), svg("svg", { height: HEIGHT, "aria-hidden": "true" })];
  let points = [],
    totals = {},
    blank,
    cursor = null;

  const slot = () => (plot.clientWidth - MARGIN.left - MARGIN.right) / points.length;
  const move = (to) => {
    cursor = to === null ? null : Math.max(0, Math.min(points.length - 1, to));
    draw();
  };
  const on = {
    pointermove: ({ clientX }) =>
      move(Math.floor((clientX - plot.getBoundingClientRect().left - MARGIN.left) / slot())),
    pointerleave: () => move(null),
    focus: () => move(cursor ?? Infinity),
    blur: () => move(null),
    keydown(event) {
      const from = cursor ?? points.length;
      const to = { ArrowLeft: from - 1, ArrowRight: from + 1, Home: 0, End: Infinity }[event.key];
      if (to === undefined) return;
      event.preventDefault();
      move(to);
    },
  };
  const plot = h("div.plot", { tabindex: 0, role: "slider", "aria-label": `${title} over time`, on }, canvas);

  function drawLegend() {
    const point = points[cursor] ?? totals;
    const value = ({ name }) => (point[name] == null ? "—" : format(point[name]));
    const moment = points[cursor] ? clock(point.time) : summary;
    const key = (one) => h("span", h("i", { class: one.colour }), `${one.label} `, h("strong", value(one)));
    patch(legend, series.map(key), h("span.muted.moment", moment));
    plot.ariaValueMax = points.length - 1;
    plot.ariaValueNow = cursor ?? points.length - 1;
    plot.ariaValueText = [moment, ...series.map((it) => `${it.label} ${value(it)}`)].join(", ");
  }

  function draw() {
    drawLegend();
    if (!points.length || !plot.clientWidth) return;
    const values = (point) => series.map(({ name }) => point[name] ?? 0);
    const height = (all) => (stacked ? all.reduce((a, b) => a + b) : Math.max(...all));
    const most = Math.max(1, ...points.map(values).map(height));
    const step = stepFor(most);
    const rules = Array.from({ length: Math.ceil(most / step) + 1 }, (_, at) => at * step);
    const [floor, right, width] = [HEIGHT - MARGIN.bottom, plot.clientWidth - MARGIN.right, slot()];
    const x = (at) => MARGIN.left + (at + 0.5) * width;
    const y = (value) => floor - (value / rules.at(-1)) * (floor - MARGIN.top);
    const lasts = points[1].time - points[0].time;
    const isMarked = (point, at) =>
      point.time % ((lasts * points.length) / TIME_MARKS) === 0 && x(at) < right - 14;
    const rule = (value) => [
      svg("line.rule", { x1: MARGIN.left, x2: right, y1: y(value), y2: y(value) }),
      svg("text.end", { x: MARGIN.left - 8, y: y(value) + 4 }, value ? format(value) : "0"),
    ];
    const time = (point, at) =>
      isMarked(point, at) && svg("text.middle", { x: x(at), y: HEIGHT - 5 }, clock(point.time).slice(0, 5));
    const band = () => ({ x: x(cursor) - width / 2, y: MARGIN.top, width, height: floor - MARGIN.top });
    patch(
      canvas,
      svg("g", cursor !== null && svg("rect.cursor", band())),
      svg("g", (blank ? [0] : rules).map(rule), points.map(time)),
      svg("g", !blank && (stacked ? bars : curves)(series, points, { x, y, slot: width })),
      blank && svg("text.middle.blank", { x: (MARGIN.left + right) / 2, y: floor / 2 }, blank),
    );
  }

  const observer = new ResizeObserver(draw);
  observer.observe(plot);
  signal.addEventListener("abort", () => observer.disconnect());
  return {
    element: h("section.card.chart", { "aria-label": title }, h("h2", title), legend, plot),
    show(data) {
      ({ points, totals, blank } = data);
      draw();
    },
  };
}
