// Keeping a view current, and acting from it.

import { pause } from "./api.js";
import { h, refusal, useEffect, useLayoutEffect, useRef, useState } from "./dom.js";
import { prose } from "./words.js";

const PASSING = ["OFFLINE", "STORE_UNAVAILABLE"];

/**
 * What `load` gives, as `{data, error}`. It is loaded again when `stamp` changes, never twice at once.
 * `key` says what is being loaded: with another key, the old data is dropped. `load` is given what it last gave.
 */
export function useLoaded(key, stamp, load) {
  const [state, setState] = useState({});
  const [wanted, job] = [JSON.stringify(key), useRef()];
  useLayoutEffect(() => {
    const own = (job.current = { key: wanted });
    return () => (own.isOver = true);
  }, [wanted]);
  useLayoutEffect(() => void again(Object.assign(job.current, { load, isDue: true }), setState), [wanted, JSON.stringify(stamp)]);
  return state.key === wanted ? state : { earlier: state.data };
}

async function again(job, setState) {
  if (job.isBusy) return;
  job.isBusy = true;
  while (job.isDue && !job.isOver) {
    let error = null;
    const began = performance.now();
    job.isDue = false;
    try {
      job.data = await job.load(job.data);
    } catch (raised) {
      error = raised;
    }
    if (!job.isOver) setState({ key: job.key, data: job.data, error });
    job.isDue ||= PASSING.includes(error?.code);
    // What is slow to load is loaded less often, so that an open page does not keep the server busy.
    await pause(error ? 1000 : Math.min(5000, Math.max(200, 3 * (performance.now() - began))));
  }
  job.isBusy = false;
}

/** A count that rises every `milliseconds` while the tab can be seen, and a function that raises it now. */
export function useTicks(milliseconds) {
  const [count, setCount] = useState(0);
  const tick = () => document.hidden || setCount((last) => last + 1);
  useEffect(() => {
    const timer = setInterval(tick, milliseconds);
    document.addEventListener("visibilitychange", tick);
    return () => (clearInterval(timer), document.removeEventListener("visibilitychange", tick));
  }, []);
  return [count, tick];
}

/** Whatever is shown of a run can have changed only if this has. */
export const stampOf = (run) => [run.last_event, run.status, run.waiting_for, run.deleted, run.cost];

export const trouble = (error) => error && h("p", { class: "trouble", role: "alert" }, prose(error.message));

/** The API names a field as the form's control is named. The reader knows it by its label. */
export function inOwnWords(error, form) {
  const label = (name) => form?.elements[name]?.closest("label")?.firstChild.textContent;
  const own = error.code === "BAD_INPUT" ? error.problems.filter((each) => label(each.path)) : [];
  if (own.length) return own.map((each) => `${label(each.path)} ${each.message.replace(/^(Input|String) /, "")}.`).join(" ");
  return prose(error.message.replace(/`(\w+)`/g, (whole, name) => (label(name) ? `“${label(name)}”` : whole)));
}

/** A maker of handlers that take one press at a time, and the element that shows a refusal until `state` changes. */
export function useAction(state) {
  const [words, setWords] = useState(null);
  const busy = useRef(false);
  useEffect(() => setWords(null), [state]);
  const acting = (act) => async (event) => {
    event.preventDefault();
    if (busy.current) return;
    busy.current = true;
    setWords(null);
    try {
      await act(event);
    } catch (error) {
      setWords(inOwnWords(error, event.target.closest("form")));
    }
    busy.current = false;
  };
  return [acting, words && refusal(words)];
}

/** Text that outlasts a reload, and a visit to another view. */
export function useTyped(key, initial = "") {
  const [text, setText] = useState(() => sessionStorage.getItem(key) ?? initial);
  function keep(typed) {
    setText(typed);
    sessionStorage.setItem(key, typed);
  }
  return [text, keep];
}

export const useTitle = (title) => useLayoutEffect(() => void (document.title = `${title} · Rondel`), [title]);
