// Replies as they are written.

import { h } from "./dom.js";

const MOST_SHOWN = 8;

export class Speech {
  element = h("div", { class: "turns speech" });
  #open = new Map();
  #ended = [];

  hear({ type, path, data }) {
    if (type === "turn_started" || type === "text_withdrawn" || type === "attempt_failed") this.#take(path)?.remove();
    if (type === "turn_started" && this.#open.size < MOST_SHOWN) {
      const head = h("header", {}, h("strong", {}, path), h("span", { class: "muted" }, `${data.model} is writing`));
      const turn = h("article", { class: "turn writing" }, head, h("div", { class: "text" }));
      this.#open.set(path, turn);
      this.element.append(turn);
    }
    if (type === "text") this.#open.get(path)?.lastChild.append(data.text);
    if (type === "turn_ended" || type === "step_ended") this.#end(this.#take(path));
  }

  paths() {
    return [...this.#open.keys()];
  }

  /** Those that have ended. They stay until the transcript has them, so the text does not blink. */
  finished() {
    return [...this.#ended];
  }

  drop(turns) {
    for (const turn of turns) turn.remove();
    this.#ended = this.#ended.filter((turn) => turn.parentNode);
  }

  clear() {
    this.#open.clear();
    this.element.replaceChildren();
  }

  #end(turn) {
    if (!turn?.lastChild.textContent) return turn?.remove();
    turn.classList.remove("writing");
    turn.querySelector(".muted").remove();
    this.#ended.push(turn);
  }

  #take(path) {
    const turn = this.#open.get(path);
    this.#open.delete(path);
    return turn;
  }
}
