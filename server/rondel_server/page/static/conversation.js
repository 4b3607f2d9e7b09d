// The turns in order, each voice in its own colour. The latest are loaded first.

import { get } from "./api.js";
import { empty, fill, h, show } from "./dom.js";
import { acting } from "./live.js";
import { asText, body, capital, dollars, number, prose } from "./words.js";

const PAGE = 40;
const COLOURS = 6;

export function conversationTab({ path, speech }) {
  const [top, turns] = [h("div", { class: "row pages" }), h("div", { class: "turns" })];
  const refusal = h("p", { class: "refusal", role: "alert" });
  const voices = new Map();
  let [first, last] = [null, 0];

  function card(turn) {
    const voice = turn.model ? (turn.speaker ?? turn.step) : "Steer";
    if (turn.model && !voices.has(voice)) voices.set(voice, (turn.party ?? voices.size) % COLOURS);
    const price = turn.reused ? "reused, not billed" : turn.model && dollars(turn.usd);
    const facts = [`#${turn.n}`, turn.path, turn.model, price, turn.model && turn.note];
    return h(
      "article",
      { class: `turn ${turn.model ? `voice-${voices.get(voice)}` : "steer"}` },
      h("header", {}, h("strong", {}, voice), h("span", { class: "muted" }, facts.filter(Boolean).join(" · "))),
      turn.reasoning && h("details", {}, h("summary", {}, "Reasoning"), body(turn.reasoning)),
      body(turn.text),
      turn.tool_calls.map((call) => h("div", { class: "code" }, body(`→ ${call.name}(${call.arguments})`))),
      turn.model && prompt(path, turn.n),
    );
  }

  const load = (count) =>
    acting(refusal, async () => {
      const after = Math.max(0, first - 1 - count);
      const earlier = await get(`${path}/transcript`, { after, limit: first - 1 - after });
      turns.prepend(...earlier.map(card));
      first = after + 1;
      drawTop();
    });

  const drawTop = () =>
    show(top, first, () =>
      first === null ? empty("No turn has ended yet.") : first > 1 && [
        h("button", { "data-key": "earlier", onclick: load(PAGE) }, "Show earlier turns"),
        first > PAGE && h("button", { class: "quiet", onclick: load(first) }, `Show all ${number(first - 1)}`),
      ]);

  async function update() {
    const fresh = await get(`${path}/transcript`, first === null ? { last: PAGE } : { after: last, limit: 500 });
    const atTheEnd = first !== null && scrollY > 0 && innerHeight + scrollY > document.body.scrollHeight - 200;
    if (fresh.length) [first, last] = [first ?? fresh[0].n, fresh.at(-1).n];
    turns.append(...fresh.map(card));
    drawTop();
    if (atTheEnd && fresh.length) scrollTo(0, document.body.scrollHeight);
  }

  return { element: h("div", { class: "reading" }, top, refusal, turns, speech.element), update };
}

function prompt(path, n) {
  const messages = h("div", { class: "prompt" });
  async function ontoggle() {
    try {
      const [turn] = await get(`${path}/transcript`, { after: n - 1, limit: 1, prompts: true });
      show(messages, n, () => turn.prompt.map((each) => [h("h3", {}, capital(each.role)), body(each.content || asText(each.tool_calls ?? ""))]));
    } catch (error) {
      fill(messages, prose(error.message));
    }
  }
  return h("details", { ontoggle }, h("summary", {}, "Exact prompt"), messages);
}
