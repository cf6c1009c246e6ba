// Light or dark: the system's choice, until the operator makes another.

const KEY = "lazaret-theme";
const system = matchMedia("(prefers-color-scheme: dark)");

export function applyTheme() {
  document.documentElement.dataset.theme = localStorage.getItem(KEY) ?? "system";
}

export function toggleTheme() {
  const usual = system.matches ? "dark" : "light";
  const wanted = (localStorage.getItem(KEY) ?? usual) === "dark" ? "light" : "dark";
  if (wanted === usual) localStorage.removeItem(KEY);
  else localStorage.setItem(KEY, wanted);
  applyTheme();
}
