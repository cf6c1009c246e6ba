// The frame around every view: navigation, who is signed in, and which view an address means.

import { get } from "./api.js";
import { h, patch } from "./dom.js";
import { capital, cut } from "./format.js";
import { closeDialogs } from "./forms.js";
import { icon } from "./icons.js";
import { poll } from "./live.js";
import { may } from "./rights.js";
import { address, place } from "./router.js";
import { toggleTheme } from "./theme.js";
import { agent } from "./views/agent.js";
import { agents } from "./views/agents.js";
import { approval } from "./views/approval.js";
import { approvals } from "./views/approvals.js";
import { log } from "./views/log.js";
import { overview } from "./views/overview.js";
import { partner } from "./views/partner.js";
import { partners } from "./views/partners.js";
import { sandbox } from "./views/sandbox.js";
import { sandboxes } from "./views/sandboxes.js";
import { task } from "./views/task.js";
import { tasks } from "./views/tasks.js";
import { empty, heading, iconButton, link } from "./widgets.js";

const SECTIONS = [
  { name: "overview", all: overview },
  { name: "tasks", all: tasks, one: task },
  { name: "approvals", all: approvals, one: approval },
  { name: "partners", all: partners, one: partner },
  { name: "agents", all: agents, one: agent },
  { name: "sandboxes", all: sandboxes, one: sandbox },
  { name: "log", all: log, right: "audit" },
];

const nowhere = () => [
  heading("Not found"),
  empty("info", "The console has no such page", null, link([], "Go to the overview")),
];

export function shell(app, { signal, operator, signOut }) {
  const nav = h("nav", { "aria-label": "Sections" });
  const main = h("main.stack", { tabindex: -1 });
  let section,
    visit,
    waiting = 0;

  const entry = ({ name }) =>
    h(
      "a",
      { key: name, href: address([name]), "aria-current": name === section?.name && "page" },
      icon(name),
      capital(name),
      name === "approvals" && waiting > 0 && h("span.count", waiting, h("span.unseen", " waiting")),
    );
  const drawNav = () => patch(nav, SECTIONS.filter((it) => may(it.right ?? "see")).map(entry));

  const recount = poll(signal, 3000, async (isLatest) => {
    const all = await get("/v1/approvals", {}, signal).catch(() => null);
    if (!all || !isLatest()) return;
    waiting = all.filter((it) => it.state === "pending").length;
    drawNav();
  });

  function show(event) {
    if (signal.aborted) return;
    visit?.abort();
    visit = new AbortController();
    closeDialogs();
    const {
      segments: [name = "overview", id, tab],
      query,
    } = place();
    section = SECTIONS.find((it) => it.name === name);
    const view = (id === undefined ? section?.all : section?.one) ?? nowhere;
    const given = { signal: AbortSignal.any([signal, visit.signal]), id, tab, query, recount };
    main.replaceChildren(...view(given).flat().filter(Boolean));
    const titles = [id && cut(id, 24), capital(section?.name ?? "not found"), "Lazaret"];
    document.title = titles.filter(Boolean).join(" · ");
    drawNav();
    if (event) {
      scrollTo(0, 0);
      (main.querySelector("h1") ?? main).focus({ preventScroll: true });
    }
  }

  const skip = (event) => {
    event.preventDefault();
    main.focus();
  };
  app.replaceChildren(
    h("a.skip", { href: "#/", on: { click: skip } }, "Skip to content"),
    h(
      "div.frame",
      h(
        "header.sidebar",
        h("div.brand", h("img", { src: "/assets/mark.svg", alt: "" }), "Lazaret"),
        nav,
        h(
          "div.operator",
          h(
            "div",
            h("bdi", { title: operator.name }, operator.name),
            h("small.muted", operator.roles.join(", ")),
          ),
          iconButton("theme", "Switch between light and dark", toggleTheme),
          iconButton("leave", "Sign out", signOut),
        ),
      ),
      main,
    ),
  );
  addEventListener("hashchange", show, { signal });
  show();
}
