// Keeps a part of the page up to date.

import { h, patch } from "./dom.js";
import { button, failure, notice } from "./widgets.js";

/** Runs `step` now and after each pause, but not in a hidden tab. What it returns runs it at once. */
export function poll(signal, pause, step) {
  let timer,
    turn = 0,
    isDue = false;
  const run = async () => {
    clearTimeout(timer);
    if (signal.aborted) return;
    const mine = ++turn;
    const isLatest = () => mine === turn && !signal.aborted;
    isDue = false;
    await step(isLatest);
    const wait = typeof pause === "function" ? pause() : pause;
    if (wait && isLatest()) timer = setTimeout(() => (document.hidden ? (isDue = true) : run()), wait);
  };
  document.addEventListener("visibilitychange", () => isDue && !document.hidden && run(), { signal });
  signal.addEventListener("abort", () => clearTimeout(timer));
  run();
  return run;
}

/** A region that shows what `load` gives. If a later load fails, it says that it is out of date. */
export function live(signal, { load, render, every }) {
  const loading = h("div.loading", { role: "status" }, "Loading…");
  const [trouble, content] = [h("div.slot"), h("div.stack", loading)];
  let isShown = false,
    isHopeless = false;
  const pause = () => !isHopeless && (typeof every === "function" ? every() : every);

  const refresh = poll(signal, pause, async (isLatest) => {
    try {
      const data = await load();
      if (!isLatest()) return;
      patch(content, render(data));
      patch(trouble);
      [isShown, isHopeless] = [true, false];
    } catch (error) {
      if (!isLatest()) return;
      isHopeless = error.status >= 400 && error.status < 500;
      if (isHopeless || !isShown) patch(content);
      const again = button("Try again", () => refresh());
      const stale = () => notice("warn", "This may be out of date", error, again);
      patch(trouble, isShown && !isHopeless ? stale() : failure(error, again));
    }
  });
  return { element: h("div.stack", { tabindex: -1 }, trouble, content), refresh };
}
