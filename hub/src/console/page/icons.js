// Line icons on a grid of 16.

import { svg } from "./dom.js";

const RING = "M14.25 8a6.25 6.25 0 1 1-12.5 0a6.25 6.25 0 0 1 12.5 0";

export const PATHS = {
  overview: "M1.5 8.5h3l2-5.5 3 10 2-4.5h3",
  agents: "M3 5.5h10v8H3zM8 5.5v-3M6 9v1M10 9v1M1 9v1.5M15 9v1.5",
  partners:
    "M8.5 5a2.5 2.5 0 1 1-5 0a2.5 2.5 0 0 1 5 0M1.5 13.5c0-5 9-5 9 0M11 2.7c2.3.8 2.3 3.8 0 4.6M12.5 10c1.3.6 2 1.8 2 3.5",
  tasks: "M6 4h8M6 8h8M6 12h8M2 4h1M2 8h1M2 12h1",
  approvals: "M2 9l2-6h8l2 6v4H2zM2 9h3.5l1 1.5h3l1-1.5H14",
  sandboxes: "M8 1.5l6 3v7l-6 3-6-3v-7zM2 4.5l6 3 6-3M8 7.5v7",
  log: "M3.5 1.5h6l3 3v10h-9zM6 8h4M6 11h4",
  good: `${RING}M5.3 8.2l1.9 1.9 3.5-4`,
  bad: `${RING}M5.8 5.8l4.4 4.4M10.2 5.8l-4.4 4.4`,
  warn: "M8 2l6.5 11.5h-13zM8 6.5v3M8 11.5v.1",
  plain: "M10.5 8a2.5 2.5 0 1 1-5 0a2.5 2.5 0 0 1 5 0",
  info: `${RING}M8 7.5V11M8 5v.1`,
  lock: "M3.5 7h9v7h-9zM5.5 7V4.5a2.5 2.5 0 0 1 5 0V7",
  copy: "M5.5 5.5h8v8h-8zM2.5 10.5v-8h8",
  theme: `${RING}M8 2v12M8 5l3-2M8 8l5-3M8 11l6-3.5`,
  leave: "M6 2.5H2.5v11H6M6.5 8H14M11 5l3 3-3 3",
};

export const icon = (name) =>
  svg("svg.icon", { viewBox: "0 0 16 16", "aria-hidden": "true" }, svg("path", { d: PATHS[name] }));
