// Keeping a view current.

import { pause } from "./api.js";
import { fill } from "./dom.js";
import { prose } from "./words.js";

const banner = document.getElementById("trouble");

export function complain(error) {
  banner.hidden = !error;
  fill(banner, error && prose(error.message));
}

/**
 * Call `refresh` now and every `milliseconds` while the tab can be seen, never twice at once.
 * The function returned asks for a call soon.
 */
export function keepFresh(signal, milliseconds, refresh) {
  let busy = false;
  let again = false;
  async function soon() {
    again = true;
    if (busy) return;
    busy = true;
    while (again && !signal.aborted) {
      again = false;
      try {
        await refresh();
        complain(null);
      } catch (error) {
        if (!signal.aborted) complain(error);
      }
      await pause(200);
    }
    busy = false;
  }
  const ifSeen = () => document.hidden || soon();
  const timer = setInterval(ifSeen, milliseconds);
  document.addEventListener("visibilitychange", ifSeen, { signal });
  signal.addEventListener("abort", () => clearInterval(timer));
  soon();
  return soon;
}

/** A handler that takes one press at a time, and shows a refusal in `place`. */
export function acting(place, act) {
  let busy = false;
  return async (event) => {
    event.preventDefault();
    if (busy) return;
    busy = true;
    fill(place);
    try {
      await act(event);
    } catch (error) {
      fill(place, prose(error.message));
    }
    busy = false;
  };
}
