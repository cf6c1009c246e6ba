// A task's tree as a graph, beside all that is known of the hop that is chosen.

import { get, path } from "../api.js";
import { party } from "../directory.js";
import { h, patch } from "../dom.js";
import { counted, json, local } from "../format.js";
import { graph } from "../graph.js";
import { list, readTree, text } from "../hops.js";
import { icon } from "../icons.js";
import { live } from "../live.js";
import { block, card, chips, code, command, facts, muted, notice, status, taskLink } from "../widgets.js";

const KEY = { good: "Checked by this hub", info: "Another hub's word", warn: "Not proven", bad: "Failed" };

const flat = (hop) => [hop, ...hop.calls.flatMap(flat)];

function details({ key, agent, state, isRemote, findings, summary, facts: given }) {
  const { task, hub, partner, terms, accepted, ended } = given;
  const finding = ({ tone, title, detail, values }) =>
    h(
      "li",
      { class: tone },
      icon(tone),
      h(
        "div",
        h("strong", title),
        detail && h("small.muted", detail),
        values.length > 0 && facts(values.map(([name, value]) => [name, code(value)])),
      ),
    );
  const sent = ({ to, effect, actions, labels }) =>
    h(
      "div",
      code(to),
      muted(` ${counted(actions, `${effect} action`)} `),
      labels.length > 0 && chips(labels),
    );
  const isPassedOn = terms?.origin && terms.origin.task !== task;
  return h(
    "section.card.hop",
    { key, "aria-label": "Chosen hop" },
    h("header", h("h2", agent, muted(` hop ${key}`)), status(state)),
    h(
      "div.inside",
      isRemote &&
        notice("info", "On another hub", "This is what its receipt states. This hub did not see it happen."),
      h("ul.findings", findings.map(finding)),
      facts([
        ["Task", isRemote ? code(text(task)) : taskLink(text(task))],
        ["Hub", code(text(hub))],
        ["Partner", partner && (isRemote ? code(text(partner)) : party(partner))],
        ["On behalf of", isPassedOn && code(text(terms.origin.subject))],
        ["May call", terms && chips(list(terms.scope).map(text), "No agent")],
        ["Depth left", terms && text(terms.depth)],
        ["Budget", terms?.budget && code(text(terms.budget))],
        ["Labels", list(given.labels).length > 0 && chips(given.labels.map(text))],
        ["Sent to", summary.left.length > 0 && summary.left.map(sent)],
        [
          "Approvals",
          summary.approvals.length > 0 &&
            h(
              "span.chips",
              summary.approvals.map((it) => status(it.state)),
            ),
        ],
        ["Accepted", accepted && local(text(accepted))],
        ["Ended", ended && local(text(ended))],
        ["Cause", given.code !== state && given.code && code(text(given.code))],
      ]),
      h("details.more", h("summary", "All its facts"), block(json({ ...given, summary }), "Facts")),
    ),
  );
}

export function delegation({ signal, id, hasEnded }) {
  let chosen = "1",
    root;

  function render() {
    const hops = flat(root);
    const legend = Object.entries(KEY).map(([tone, meaning]) =>
      h("span", h("span", { class: tone }, icon(tone)), meaning),
    );
    const picture = [
      graph(root, chosen, choose),
      h("div.inside", h("div.legend", legend), command("task", "show", id)),
    ];
    return h(
      "div.beside",
      card("Delegation", picture, { flush: true, aside: muted(counted(hops.length, "task")) }),
      details(hops.find((it) => it.key === chosen) ?? root),
    );
  }

  function centre() {
    const [canvas, first] = [".graph", ".node"].map((it) => region.element.querySelector(it));
    canvas?.scrollTo(
      first.transform.baseVal[0].matrix.e + (first.getBBox().width - canvas.clientWidth) / 2,
      0,
    );
  }

  function choose(key) {
    chosen = key;
    patch(region.element.lastChild, render());
  }

  const region = live(signal, {
    load: () => get(path`/v1/tasks/${id}`, {}, signal),
    render(tree) {
      if (!root) requestAnimationFrame(centre);
      root = readTree(tree);
      return render();
    },
    every: () => (hasEnded() && root?.facts.state ? 15_000 : 1500),
  });
  return region.element;
}
