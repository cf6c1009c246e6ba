// How to sign in, and why the last attempt or session ended.

import { h } from "../dom.js";
import { button, command, notice } from "../widgets.js";

const FAILED = "The sign-in failed";
// Anybody can write an address, so nothing from one is shown.
const OUTCOMES = new Map(
  Object.entries({
    signed_out: ["info", "You have signed out"],
    session_ended: [
      "warn",
      "Your session has ended",
      "It expired, an admin ended it, or the hub restarted. Sign in again.",
    ],
    link_refused: [
      "bad",
      "This link no longer works",
      "A link works once, and only for a short time. Make a new one.",
    ],
    unreachable: ["bad", "The hub does not answer", "Check that it is running, and that you can reach it."],
    no_role: [
      "bad",
      "You have no role here",
      "Your provider knows you, but the hub gives you no role. Ask an admin.",
    ],
    no_provider: ["bad", FAILED, "This hub has no single sign-on. Use a link."],
    provider_unavailable: [
      "bad",
      FAILED,
      "The hub could not reach your identity provider. Try again, or use a link.",
    ],
    provider_refused: ["bad", FAILED, "Your identity provider refused it."],
    invalid_token: ["bad", FAILED, "The hub did not accept your provider's answer. Its log says why."],
    sign_in_expired: ["bad", FAILED, "It took too long, or began in another browser. Try again."],
  }),
);

export function signIn(app, { oidc, error, retry }) {
  const [tone, title, detail] = OUTCOMES.get(error) ?? ["bad", FAILED, "Try again."];
  const single = () => location.assign("/oidc/start");
  document.title = "Sign in · Lazaret";
  app.replaceChildren(
    h(
      "main.sign-in",
      h(
        "div.card.stack",
        h("img", { src: "/assets/mark.svg", alt: "" }),
        h("h1", { tabindex: -1 }, "Sign in to Lazaret"),
        error && notice(tone, title, detail, error === "unreachable" && button("Try again", retry)),
        oidc && button("Continue with single sign-on", single, { kind: "primary" }),
        h(
          "p.muted",
          `${oidc ? "Or run" : "Run"} this beside the hub's configuration, and open the link that it prints.`,
        ),
        command("console"),
      ),
    ),
  );
  app.querySelector("h1").focus();
}
