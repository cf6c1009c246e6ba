// Turns values into words.

/** Characters that show nothing, or that change how their neighbours are shown. */
export const UNSEEN = /([\p{Cc}\p{Cf}\p{Cs}\p{Zl}\p{Zp}\p{Default_Ignorable_Code_Point}\u2800]+)/u;
const NAMED = { "\n": "\\n", "\r": "\\r", "\t": "\\t" };
const SPANS = [
  ["d", 86400],
  ["h", 3600],
  ["min", 60],
  ["s", 1],
];

export const escaped = (run) =>
  Array.from(run, (it) => NAMED[it] ?? `\\u{${it.codePointAt(0).toString(16)}}`).join("");

export const visible = (text) =>
  String(text)
    .split(UNSEEN)
    .map((part, at) => (at % 2 ? escaped(part) : part))
    .join("");

export const number = (value) => Number(value).toLocaleString("en", { maximumFractionDigits: 2 });
export const counted = (count, one, many = `${one}s`) => `${number(count)} ${count === 1 ? one : many}`;
export const words = (code) => String(code).replace("TASK_STATE_", "").replaceAll("_", " ").toLowerCase();
export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const sentence = (text) => capital(text) + (/[.!?]$/.test(text) ? "" : ".");
export const json = (value) => JSON.stringify(value, null, 2);
export const cost = (value) => Number(value).toLocaleString("en", { maximumFractionDigits: 6 });

export function cut(text, most) {
  const all = Array.from(visible(text));
  return all.length > most ? `${all.slice(0, most - 1).join("")}…` : all.join("");
}

/** Keeps both ends, since DIDs start alike. */
export const brief = (id) => (id.length > 28 ? `${id.slice(0, 16)}…${id.slice(-6)}` : id);

export function bytes(count) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(count, 1)) / 10), units.length - 1);
  return `${number(Number((count / 1024 ** power).toFixed(1)))} ${units[power]}`;
}

export function milliseconds(count) {
  const [unit, size] = count < 1000 ? ["ms", 1] : count < 120_000 ? ["s", 1000] : ["min", 60_000];
  return `${number(Number((count / size).toPrecision(3)))} ${unit}`;
}

export function span(seconds) {
  const [unit, size] = SPANS.find(([, size]) => seconds >= size) ?? SPANS.at(-1);
  const count = Math.round(seconds / size);
  return unit === "d" ? counted(count, "day") : `${count} ${unit}`;
}

export const secondsUntil = (time) => (new Date(time) - Date.now()) / 1000;

export function relative(time) {
  const ahead = secondsUntil(time);
  if (Math.abs(ahead) < 10) return ahead > 1 ? "in a moment" : "just now";
  return ahead > 0 ? `in ${span(ahead)}` : `${span(-ahead)} ago`;
}

/** As `2026-07-01 09:00:00`, in the browser's zone. */
export function local(time) {
  const date = new Date(time);
  if (Number.isNaN(date.getTime())) return String(time);
  const shifted = new Date(date - date.getTimezoneOffset() * 60_000);
  return shifted.toISOString().slice(0, 19).replace("T", " ");
}

export const clock = (time) => local(time).slice(11);

/** One word for a shell. What cannot be seen is spelt out in bytes, so that it is safe to paste. */
function quoted(word) {
  if (/^[\w@%+:,./-][\w@%+=:,./-]*$/.test(word)) return word;
  if (!UNSEEN.test(word)) return `'${word.replaceAll("'", "'\\''")}'`;
  const hex = (byte) => `\\x${byte.toString(16).padStart(2, "0")}`;
  const spell = (part, at) =>
    at % 2 ? Array.from(new TextEncoder().encode(part), hex).join("") : part.replace(/['\\]/g, "\\$&");
  return `$'${word.split(UNSEEN).map(spell).join("")}'`;
}

export const commandLine = (...parts) =>
  ["lazaret", ...parts.flat(Infinity)].map((part) => quoted(String(part))).join(" ");
