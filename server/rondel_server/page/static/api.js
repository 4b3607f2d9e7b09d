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
    if (options.signal?.aborted) throw error;
    throw new Refusal({ code: "OFFLINE", message: "The server does not answer. Is `rondel serve` still running?" });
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
  return { found: await reply.json(), more: reply.headers.has("link") };
}

export const get = async (path, values) => (await getPage(path, values)).found;

export const getFile = async (path, values = {}) => (await request(`${path}?${query(values)}`, {})).blob();

export async function post(path, body = {}, more = {}) {
  const isRaw = typeof body === "string" || body instanceof Blob;
  const headers = { "content-type": isRaw ? "application/yaml" : "application/json", ...more };
  return (await request(path, { method: "POST", headers, body: isRaw ? body : JSON.stringify(body) })).json();
}

/** For a start, a fork or a steer. Until one is known to have been taken, the same request has the same key, even after a reload. */
export async function postOnce(path, body) {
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

/** A run's events until `signal` aborts, across lost connections. EventSource cannot send a token. */
export async function follow(id, signal, hear) {
  let headers = {};
  while (!signal.aborted) {
    try {
      const reply = await request(`${runPath(id)}/events?live=true`, { signal, headers });
      if (reply.status === 204) return;
      const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
      for (let rest = "", piece; !(piece = await reader.read()).done; ) {
        const lines = (rest + piece.value).split("\n");
        rest = lines.pop();
        for (const line of lines.filter((each) => each.startsWith("data: "))) {
          const event = JSON.parse(line.slice(6));
          headers = { "last-event-id": event.seq };
          hear(event);
        }
      }
    } catch {
      // The view's own refreshes say what is wrong.
    }
    await pause(1000);
  }
}
