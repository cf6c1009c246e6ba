// Gathers the hub's samples into the points of a chart.

const POINTS = 60;
const COUNTS = ["completed", "failed", "refusals", "blocks"];
const LEVELS = ["live", "pool_ready", "pool_size", "gpus_leased", "gpus"];
// Percentiles cannot be merged, so a point shows its worst sample.
const PEAKS = ["p50_ms", "p95_ms"];

function merge(samples) {
  if (!samples.length) return {};
  const all = (name) => samples.map((it) => it[name]).filter((it) => it != null);
  return Object.fromEntries([
    ...COUNTS.map((name) => [name, all(name).reduce((a, b) => a + b, 0)]),
    ...LEVELS.map((name) => [name, all(name).at(-1)]),
    ...PEAKS.map((name) => [name, all(name).length ? Math.max(...all(name)) : null]),
  ]);
}

/** The last so many minutes, by the hub's clock. A time with no sample has no values. */
export function gather(samples, minutes) {
  const lasts = (minutes * 60_000) / POINTS;
  const slot = (time) => Math.floor(new Date(time) / lasts);
  const slots = Map.groupBy(samples, (it) => slot(it.time));
  const first = slot(samples.at(-1)?.time ?? Date.now()) - POINTS + 1;
  const groups = Array.from({ length: POINTS }, (_, at) => slots.get(first + at) ?? []);
  const points = groups.map((group, at) => ({ time: (first + at) * lasts, ...merge(group) }));
  return { points, totals: merge(groups.flat()) };
}
