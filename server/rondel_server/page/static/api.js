// Every request to the server.

const link = new URL(location.href);
if (link.searchParams.has("token")) {
  localStorage.setItem("token", link.searchParams.get("token"));
  link.search = "";
  history.replaceState(null, "", link);
}

export class Refusal extends Error {
  constructor({ code, message, problems = [] }) {
    super(code === "UNAUTHORIZED" ? "You are signed out. Open the link that `rondel serve` printed." : message);
    Object.assign(this, { code, problems });
  }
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

export const query = (values) =>
  new URLSearchParams(Object.entries(values).filter(([, value]) => ![null, undefined, ""].includes(value))).toString();

export const runPath = (id) => `v1/runs/${encodeURIComponent(id)}`;

export async function getPage(path, values = {}) {
  const reply = await request(`${path}?${query(values)}`, {});
  return { found: await reply.json(), more: reply.headers.has("link") };
}

export const get = async (path, values) => (await getPage(path, values)).found;

export async function post(path, body = {}) {
  const isText = typeof body === "string";
  const headers = { "content-type": isText ? "application/yaml" : "application/json" };
  return (await request(path, { method: "POST", headers, body: isText ? body : JSON.stringify(body) })).json();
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
