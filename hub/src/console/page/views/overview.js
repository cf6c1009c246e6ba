// How the hub stands now, and its last hour.

import { get } from "../api.js";
import { chart } from "../charts.js";
import { h, patch } from "../dom.js";
import { capital, counted, milliseconds, number, secondsUntil, span, words } from "../format.js";
import { gather } from "../history.js";
import { live } from "../live.js";
import { may } from "../rights.js";
import { address, setQuery } from "../router.js";
import { card, code, copyable, facts, heading, link, meter, muted, notice, when } from "../widgets.js";
import { EXPIRES_SOON } from "./terms.js";

const RANGES = [5, 15, 60];
const MOST_SAMPLES = 720;
const series = (name, label, colour, dashed) => ({ name, label, colour, dashed });

const CHARTS = [
  {
    title: "Tasks ended",
    series: [series("completed", "Completed", "blue"), series("failed", "Failed", "red")],
    stacked: true,
    summary: "in total",
    blank: (all) => !all.completed && !all.failed && "No task has ended in this period",
  },
  {
    title: "Latency",
    series: [series("p50_ms", "Median", "blue"), series("p95_ms", "95th percentile", "amber")],
    format: milliseconds,
    summary: "at worst",
    blank: (all) => all.p50_ms == null && "No task has ended in this period",
  },
  {
    title: "Refusals and blocks",
    series: [series("refusals", "Callers refused", "amber"), series("blocks", "Actions blocked", "violet")],
    stacked: true,
    summary: "in total",
    blank: (all) => !all.refusals && !all.blocks && "Nothing was refused or blocked",
  },
  {
    title: "Pool and live tasks",
    series: [
      series("pool_ready", "Warm", "teal"),
      series("live", "Live", "blue"),
      series("pool_size", "Target", "grey", true),
    ],
    summary: "latest",
    blank: () => false,
  },
  {
    title: "GPU use",
    series: [series("gpus_leased", "Leased", "violet"), series("gpus", "Present", "grey", true)],
    summary: "latest",
    blank: (all) => !all.gpus && "This hub passes no GPU through",
  },
];

function tile(label, figure, detail, href, tone) {
  return h(
    href ? "a.card.tile" : "div.card.tile",
    { key: label, href },
    muted(label),
    h("strong", figure == null ? "—" : number(figure)),
    h("small", { class: tone ?? "muted" }, detail),
  );
}

function tiles({ live, most_live, stored, sandboxes }) {
  const { approvals_pending: waiting, longest_wait, partners, next_expiry, log } = stored ?? {};
  const known = (text) => (stored ? text : "Unknown");
  const saved = Object.entries(sandboxes).filter(([state]) => state !== "running");
  const isSoon = next_expiry && secondsUntil(next_expiry) < EXPIRES_SOON;
  return h(
    "div.tiles",
    tile("Live tasks", live, `of ${number(most_live)} at most`, address(["tasks"], { live: true })),
    tile(
      "Approvals waiting",
      waiting,
      known(waiting ? `Oldest for ${span(longest_wait)}` : "Nothing waits"),
      address(["approvals"]),
      waiting ? "warn" : null,
    ),
    tile(
      "Partners",
      partners,
      known(next_expiry ? ["Next expiry ", when(next_expiry)] : "None admitted"),
      address(["partners"]),
      isSoon ? "warn" : null,
    ),
    tile(
      "Sandboxes running",
      sandboxes.running ?? 0,
      saved.map(([state, count]) => `${count} ${state}`).join(", ") || "None paused or archived",
      address(["sandboxes"]),
    ),
    tile(
      "Signed log entries",
      log?.entries,
      known(log?.unsigned ? `${number(log.unsigned)} not yet signed` : "None waiting"),
      may("audit") ? address(["log"]) : null,
    ),
  );
}

function identity({ hub, url, version, replica, started }) {
  return card(
    "This hub",
    facts([
      ["Identity", copyable(hub, "hub's DID")],
      ["Partners call", copyable(url, "hub's address")],
      ["Replica", replica ? code(replica) : muted("Not in a cluster")],
      ["Version", version],
      ["Started", when(started)],
    ]),
  );
}

function capacity({ pools, stored, gpus }) {
  const warm = pools
    .filter((it) => it.size > 0)
    .map(({ agent, ready, size }) => meter(agent, `${ready} of ${size} warm`, ready / size, false));
  const fullest = Object.entries(stored?.fullest ?? {}).flatMap(([whose, all]) =>
    Object.entries(all).map(([of, share]) =>
      meter(`Fullest ${whose} limit: ${words(of)}`, `${Math.round(share * 100)}%`, share),
    ),
  );
  const states = Object.entries(gpus).map(([state, count]) => `${counted(count, "GPU")} ${state}`);
  return card(
    "Capacity",
    h(
      "div.meters",
      fullest,
      warm,
      states.length > 0 && h("p", capital(states.join(", "))),
      !warm.length && h("p.muted", "No ", link(["agents"], "agent"), " keeps warm sandboxes."),
    ),
  );
}

export function overview({ signal, query }) {
  let minutes = RANGES.find((it) => it === Number(query.minutes)) ?? RANGES[0];
  let samples = [],
    unfinished = [],
    source;
  const charts = CHARTS.map((it) => ({ ...it, ...chart(signal, it) }));
  const [ranges, about] = [
    h("div.segments", { role: "group", "aria-label": "Period" }),
    h("span", "How the hub stands now."),
  ];
  const [own, room] = [h("div.slot"), h("div.slot")];
  const figures = h(
    "div.stack",
    { hidden: true },
    h(
      "div.halves",
      charts.map((it) => it.element),
      own,
    ),
    room,
  );

  function draw() {
    const { points, totals } = gather([...samples, ...unfinished], minutes);
    for (const one of charts) one.show({ points, totals, blank: one.blank(totals) });
    const choose = (range) => () => {
      minutes = range;
      setQuery({ minutes });
      draw();
    };
    patch(
      ranges,
      RANGES.map((range) =>
        h(
          "button",
          { type: "button", "aria-pressed": String(range === minutes), on: { click: choose(range) } },
          `${range} min`,
        ),
      ),
    );
  }

  async function load() {
    let status = await get("/v1/status", { after: samples.at(-1)?.time }, signal);
    // Another replica, or another run, has a history of its own.
    if (samples.length && status.started !== source) {
      status = await get("/v1/status", {}, signal);
      samples = [];
    }
    source = status.started;
    const all = new Map([...samples, ...status.history].map((it) => [it.time, it]));
    samples = [...all.values()].slice(-MOST_SAMPLES);
    // A sample has the time of its end, so the one under way is drawn where it will be.
    const began = new Date(samples.at(-1)?.time ?? status.latest.time);
    unfinished = [{ ...status.latest, time: began.getTime() + status.step * 1000 }];
    return status;
  }

  function render(status) {
    figures.hidden = false;
    draw();
    patch(own, identity(status));
    patch(room, capacity(status));
    if (status.replica) {
      patch(
        about,
        "Charts, live tasks and sandboxes are those of the replica ",
        code(status.replica),
        " alone.",
      );
    }
    const told =
      "The hub admits no task until it is back. Approvals, partners and the log cannot be counted.";
    return [!status.stored && notice("bad", "The store cannot be read", told), tiles(status)];
  }

  draw();
  return [
    heading("Overview", { about, actions: ranges }),
    live(signal, { load, render, every: 2500 }).element,
    figures,
  ];
}
