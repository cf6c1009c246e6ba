// What a task says as it runs: its messages and artifacts and, on a trial, its errors and denials.

import { h, lines, patch } from "./dom.js";
import { bytes, json, number, sentence, words } from "./format.js";
import { code, failure, muted, notice, prose, status, taskLink } from "./widgets.js";

const MOST_SHOWN = 1_000_000;
const ENDS = ["completed", "failed", "canceled", "rejected"];

function partText({ text, data, url, raw, filename, mediaType }) {
  if (text !== undefined) return text;
  if (data !== undefined) return `${json(data)}\n`;
  const size = raw !== undefined && bytes(Math.floor((raw.replace(/=+$/, "").length * 3) / 4));
  return `[file: ${[filename, mediaType, size, url].filter(Boolean).join(", ")}]\n`;
}

const textOf = ({ parts }) => (parts ?? []).map(partText).join("");

/** Shows a stream of the hub's events. `done` says whether the task was seen to end. */
export function transcript(stream, { signal, linked }) {
  const [head, body, foot] = [h("div.actions", { role: "status" }), h("div.stack.tight"), h("div.slot")];
  const panes = new Map();
  let id,
    state,
    room = MOST_SHOWN;

  function write(key, title, text, replaces) {
    if (!panes.has(key)) {
      panes.set(key, h("pre.block", { tabindex: 0, role: "group", "aria-label": title }));
      body.append(h("div.pane", h("h3", title), panes.get(key)));
    }
    const pane = panes.get(key);
    const follows = pane.scrollHeight - pane.scrollTop - pane.clientHeight < 24;
    if (replaces) {
      room += Math.min(pane.textContent.length, MOST_SHOWN - room);
      pane.replaceChildren();
    }
    pane.append(lines(text.slice(0, room)));
    if (text.length > room) {
      const told = `The console shows ${number(MOST_SHOWN)} characters. \`lazaret task output\` prints all.`;
      patch(foot, notice("warn", "There is more", prose(told)));
    }
    room = Math.max(room - text.length, 0);
    if (follows) pane.scrollTop = pane.scrollHeight;
  }

  function say(message) {
    const title = message.role === "ROLE_USER" ? "Caller's message" : "Message to the caller";
    write(`message ${message.role} ${message.messageId}`, title, textOf(message), true);
  }

  function produce(artifact, appends) {
    const title = artifact.name ? `Artifact: ${artifact.name}` : "Artifact";
    write(`artifact ${artifact.artifactId}`, title, textOf(artifact), !appends);
  }

  function stand({ state: given, message }) {
    state = words(given);
    patch(
      head,
      status(state),
      linked && id && muted("Task ", taskLink(id)),
      message && h("span.said", lines(textOf(message).slice(0, 2000))),
    );
  }

  function take({ task, message, statusUpdate, artifactUpdate }) {
    if (task) {
      id = task.id;
      if (!linked) task.history?.forEach(say);
      task.artifacts?.forEach((it) => produce(it, false));
      stand(task.status);
    }
    if (message) say(message);
    if (statusUpdate) stand(statusUpdate.status);
    if (artifactUpdate) produce(artifactUpdate.artifact, artifactUpdate.append);
  }

  function deny({ method, url, code: cause, message, suggestion }) {
    const said = [message && prose(sentence(message)), muted(` (${cause})`)];
    const cure = suggestion && [h("br"), "To allow it: ", code(suggestion)];
    body.append(notice("warn", ["Denied ", code(`${method} ${url}`)], [said, cure]));
  }

  async function follow() {
    patch(head, muted("Waiting for the hub…"));
    try {
      for await (const line of stream) {
        if (line.task) take(line.task);
        if (line.notice?.stderr) write("stderr", "Standard error", line.notice.stderr);
        if (line.notice?.denial) deny(line.notice.denial);
        if (line.refused) throw Object.assign(new Error(line.refused[1]), { code: line.refused[0] });
      }
    } catch (error) {
      if (!state) patch(head);
      if (!signal.aborted) patch(foot, failure(error));
    }
    return ENDS.includes(state);
  }

  return { element: h("div.stack.tight", head, body, foot), done: follow() };
}
