// Which view is shown, and in which colours.

import { complain } from "./live.js";
import { listView } from "./list.js";
import { runView } from "./run.js";
import { startView } from "./start.js";

const main = document.querySelector("main");
let open = { name: null, leaving: new AbortController() };

function route() {
  const [path, search] = location.hash.slice(2).split("?");
  const [section, id, tab] = path.split("/");
  const name = section === "runs" && id ? `runs/${id}` : section === "new" ? "new" : "list";
  if (name !== open.name) {
    const isFirst = open.name === null;
    open.leaving.abort();
    complain(null);
    const leaving = new AbortController();
    const build = name === "new" ? startView : name === "list" ? listView : runView;
    open = { name, leaving, view: build(leaving.signal, id && decodeURIComponent(id)) };
    main.replaceChildren(open.view.element);
    scrollTo(0, 0);
    if (!isFirst) main.focus({ preventScroll: true });
  }
  open.view.go?.(tab, new URLSearchParams(search));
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
addEventListener("hashchange", route);
paint();
route();
