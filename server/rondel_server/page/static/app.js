// Which view is shown, and in which colours.

import { onAddress, place } from "./address.js";
import { signIn } from "./api.js";
import { h, render } from "./dom.js";
import { RunList } from "./list.js";
import { guardPresses } from "./presses.js";
import { watchReader } from "./reader.js";
import { Run } from "./run.js";
import { StartForm } from "./start.js";

function view() {
  const { parts: [section, id, ...rest], values } = place();
  if (section === "runs" && id) return h(Run, { key: id, id, rest, values });
  return section === "new" ? h(StartForm) : h(RunList, { values });
}

const root = document.documentElement;
const switcher = document.getElementById("theme");
const systemIsDark = matchMedia("(prefers-color-scheme: dark)");
const isDark = () => (localStorage.getItem("theme") ?? (systemIsDark.matches ? "dark" : "light")) === "dark";

function paint() {
  root.style.colorScheme = isDark() ? "dark" : "light";
  switcher.textContent = isDark() ? "Light" : "Dark";
  switcher.setAttribute("aria-label", `${switcher.textContent} theme`);
}

switcher.addEventListener("click", () => {
  localStorage.setItem("theme", isDark() ? "light" : "dark");
  paint();
});
systemIsDark.addEventListener("change", paint);
paint();
guardPresses();
watchReader();
await signIn();
onAddress(() => render(view(), document.querySelector("main")));
