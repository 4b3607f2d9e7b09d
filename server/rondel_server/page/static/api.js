// Every request to the server.

const OWN_WORDS = {
  UNAUTHORIZED: "You are signed out. Open the whole link that `rondel serve` printed.",
  RUN_NOT_FOUND: "No run has that id.",
  RUN_ID_TAKEN: "Another run has that id. Choose a new one, or leave it empty.",
};

export class Refusal extends Error {
  constructor({ code, message, problems = [] }) {
    // The API's advice names its routes, which are no help here.
    super(OWN_WORDS[code] ?? message.replace(/ (GET|POST) \/v1\/.*/, ""));
    Object.assign(this, { code, problems });
  }
}

const noAnswer = () => new Refusal({ code: "OFFLINE", message: "The server does not answer. Is `rondel serve` still running?" });

/** As `JSON.parse`, but a whole number that JavaScript would round keeps its digits. */
export function parseExactly(text) {
  const keepDigits = (_, value, { source = "" } = {}) => (/^-?\d+$/.test(source) && !Number.isSafeInteger(value) ? JSON.rawJSON(source) : value);
  return JSON.parse(text, /(?<![\d.])\d{16}/.test(text) ? keepDigits : undefined);
}

async function bodyOf(reply) {
  const text = await reply.text().catch(() => Promise.reject(noAnswer()));
  return parseExactly(text);
}

/** A link that was cut short does not replace a token that works. */
export async function signIn() {
  const link = new URL(location.href);
  const token = link.searchParams.get("token");
  if (token === null) return;
  link.search = "";
  history.replaceState(null, "", link);
  const keep = () => localStorage.setItem("token", token);
  if (!localStorage.getItem("token")) return keep();
  if (token !== localStorage.getItem("token")) await request("v1/runs?limit=1", { headers: { authorization: `Bearer ${token}` } }).then(keep, () => {});
}

async function request(path, { headers, ...options }) {
  let reply;
  try {
    reply = await fetch(path, { ...options, headers: { authorization: `Bearer ${localStorage.getItem("token")}`, ...headers } });
  } catch (error) {
    throw options.signal?.aborted ? error : noAnswer();
  }
  if (reply.ok) return reply;
  const body = await reply.json().catch(() => null);
  throw new Refusal(body?.error ?? { code: "OFFLINE", message: `The server answered ${reply.status}.` });
}

export function query(values) {
  const pairs = Object.entries(values).flatMap(([name, given]) => [given].flat().map((value) => [name, value]));
  return new URLSearchParams(pairs.filter(([, value]) => ![null, undefined, "", false].includes(value))).toString();
}

export const runPath = (id) => `v1/runs/${encodeURIComponent(id)}`;

export async function getPage(path, values = {}) {
  const reply = await request(`${path}?${query(values)}`, {});
  return { found: await bodyOf(reply), more: reply.headers.has("link") };
}

export const get = async (path, values) => (await getPage(path, values)).found;

export const getFile = async (path, values = {}) => (await request(`${path}?${query(values)}`, {})).blob();

export async function post(path, body = {}, more = {}) {
  const isRaw = typeof body === "string" || body instanceof Blob;
  const headers = { "content-type": isRaw ? "application/yaml" : "application/json", ...more };
  return bodyOf(await request(path, { method: "POST", headers, body: isRaw ? body : JSON.stringify(body) }));
}

/** For a start, a fork, a resume or a steer. Until one is known to have been taken, the same request has the same key, even after a reload. */
export async function postOnce(path, body = {}) {
  const attempt = sessionStorage.getItem("attempt") ?? crypto.getRandomValues(new Uint32Array(4)).join("-");
  sessionStorage.setItem("attempt", attempt);
  const digest = [...(path + JSON.stringify(body))].reduce((sum, letter) => (Math.imul(sum, 31) + letter.codePointAt(0)) | 0, 0);
  const run = await post(path, body, { "idempotency-key": `${attempt}:${digest}` });
  sessionStorage.removeItem("attempt");
  return run;
}

export function save(blob, name) {
  const href = URL.createObjectURL(blob);
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

export const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

async function* eventsOf(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const lines = (unfinished + piece.value).split("\n");
    unfinished = lines.pop();
    yield* lines.filter((line) => line.startsWith("data: ")).map((line) => JSON.parse(line.slice("data: ".length)));
  }
}

/** A run's events until `signal` aborts, across lost connections and resumes. EventSource cannot send a token. */
export async function follow(id, signal, hear) {
  let headers = {};
  while (!signal.aborted) {
    try {
      const reply = await request(`${runPath(id)}/events?live=true`, { signal, headers });
      for await (const event of reply.status === 204 ? [] : eventsOf(reply)) {
        headers = { "last-event-id": event.seq };
        hear(event);
      }
    } catch {
      // The view's own refreshes say what is wrong.
    }
    await pause(1000);
  }
}
