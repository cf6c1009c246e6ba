// Signs in, and then hands over to the shell.

import { dropToken, get, hasToken, keepToken, post, remove, sessionEvents } from "./api.js";
import { closeDialogs } from "./forms.js";
import { setRights } from "./rights.js";
import { shell } from "./shell.js";
import { applyTheme } from "./theme.js";
import { signIn } from "./views/sign-in.js";
import { toast } from "./widgets.js";

const app = document.getElementById("app");
let current = new AbortController();
let isSigningIn = false;

/** Takes what a sign-in has left in the address out of it, and out of the history. */
function takeArrival() {
  const [, name, value] = /^#(code|error)=(.*)$/.exec(location.hash) ?? [];
  if (!name) return null;
  history.replaceState(null, "", "/");
  return { [name]: new URLSearchParams(`it=${value}`).get("it") };
}

async function signOut() {
  try {
    await remove("/session");
  } catch (error) {
    if (error.status !== 401) return toast(`You are still signed in: ${error.message}.`);
  }
  dropToken();
  start({ error: "signed_out" });
}

async function start({ code, error } = {}) {
  current.abort();
  const { signal } = (current = new AbortController());
  closeDialogs();
  app.replaceChildren();
  isSigningIn = true;
  let session, oidc;
  try {
    if (code !== undefined) {
      const refused = (refusal) => {
        if (!refusal.status || refusal.status >= 500) throw refusal;
        error = "link_refused";
      };
      await post("/session", { code }).then(({ token }) => keepToken(token), refused);
    }
    ({ session, oidc } = await get("/session"));
  } catch {
    error = "unreachable";
  }
  if (signal.aborted) return;
  isSigningIn = false;
  setRights(session?.rights ?? []);
  if (!session) {
    error ??= hasToken() ? "session_ended" : undefined;
    return signIn(app, { oidc, error, retry: () => start({ code }) });
  }
  shell(app, { signal, operator: session.operator, signOut });
  if (error) toast(`That sign-in did not work. You are still ${session.operator.name}.`);
}

addEventListener("hashchange", () => {
  const arrival = takeArrival();
  if (arrival) start(arrival);
});
sessionEvents.addEventListener("changed", () => isSigningIn || start());

applyTheme();
start(takeArrival() ?? {});
