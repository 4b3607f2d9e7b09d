// What is shown is all in the address, so a reload, Back and a shared link give the same view.

import { query } from "./api.js";

const SECONDS_TO_LOAD = 3;
let redraw;

export function place() {
  const [path, search] = location.hash.slice(2).split("?");
  const decoded = (part) => new URLSearchParams(`part=${part.replaceAll("+", "%2B")}`).get("part");
  return { parts: path.split("/").map(decoded), values: Object.fromEntries(new URLSearchParams(search)) };
}

export const link = (parts, values = {}) => [`#/${parts.map(encodeURIComponent).join("/")}`, query(values)].filter(Boolean).join("?");
export const runLink = (id, rest = [], values = {}) => link(["runs", id, ...rest], values);

/** This view, with some of its values changed. */
export const changed = (values) => link(place().parts, { ...place().values, ...values });

/** For a choice within a view: the reader stays where they are. */
export function choose(values) {
  history.replaceState(history.state, "", changed(values));
  redraw();
}

let restoring = null;

/** The view is fetched, so it may take a moment to be as long as it was. */
function restoreScroll(top) {
  const until = Date.now() + SECONDS_TO_LOAD * 1000;
  clearInterval(restoring);
  restoring = setInterval(() => {
    scrollTo(0, top);
    if (Math.abs(scrollY - top) < 2 || Date.now() > until) stopRestoring();
  }, 30);
}

function stopRestoring() {
  clearInterval(restoring);
  restoring = null;
}

export function onAddress(draw) {
  redraw = draw;
  history.scrollRestoration = "manual";
  let noting;
  const note = () => restoring || history.replaceState({ top: scrollY }, "");
  addEventListener("scroll", () => (clearTimeout(noting), (noting = setTimeout(note, 150))));
  addEventListener("click", note, true);
  for (const type of ["wheel", "touchstart", "keydown"]) addEventListener(type, stopRestoring, { passive: true });

  function arrive(event) {
    const top = history.state?.top ?? 0;
    clearTimeout(noting);
    stopRestoring();
    draw();
    top ? restoreScroll(top) : scrollTo(0, 0);
    if (event && document.activeElement === document.body) document.querySelector("main").focus({ preventScroll: true });
  }
  addEventListener("hashchange", arrive);
  arrive();
}
