// Polls the agent for the routes that the open view reads, and for no others.

import { refresh } from "./redraw.js";

const PATIENCE_S = 20; // Longer than the agent takes to say that it has no answer.
const RETRY_S = 2;
const TYPING_MS = 150; // So that a word in a filter is one request.
const FAILURES_MAX = 3; // Fewer in a row happen on a healthy cluster, as when a manager is replaced.

const feeds = new Map();
let read = new Set();

// The latest answer of a route. Reading it while the page is drawn keeps it polled.
// While only the `listing` changes, such as its filter or order, the last rows stay until new ones come.
export function feed(path, subject = {}, { everyS = 8, listing = {} } = {}) {
  const key = urlOf(path, subject);
  if (!feeds.has(key)) feeds.set(key, new Feed(everyS));
  read.add(key);
  return feeds.get(key).from(urlOf(path, { ...subject, ...listing }));
}

function urlOf(path, parameters) {
  const given = Object.entries(parameters).flatMap(([name, values]) =>
    [values || []].flat().map((each) => [name, each]),
  );
  // Built by hand, since fetch refuses an address that has a user and password in it.
  return new URL(`${path}?${new URLSearchParams(given)}`, location.origin + location.pathname).href;
}

// Stops the feeds that weren't read since the last call, and returns the others.
export function dropUnreadFeeds() {
  for (const [key, each] of feeds) {
    if (read.has(key)) continue;
    each.stop();
    feeds.delete(key);
  }
  read = new Set();
  return [...feeds.values()];
}

document.addEventListener("visibilitychange", () => feeds.forEach((each) => each.poll()));

class Feed {
  data = null;
  refusal = null; // Why the agent won't answer this question, as when there is no such job.
  trouble = null; // Why `data` is stale.
  isAwaited = false; // Whether the present question has had no answer yet.
  #url;
  #madeAt = 0;
  #failures = 0;
  #round = 0;
  #timer;

  constructor(everyS) {
    this.everyS = everyS;
  }

  get ageS() {
    return this.data ? (Date.now() - this.#madeAt) / 1000 : 0;
  }

  from(url) {
    if (url === this.#url) return this;
    this.stop();
    this.#timer = setTimeout(() => this.poll(), this.#url ? TYPING_MS : 0);
    this.#url = url;
    this.isAwaited = true;
    return this;
  }

  stop() {
    clearTimeout(this.#timer);
    return ++this.#round;
  }

  async poll() {
    const round = this.stop();
    if (document.hidden && !this.isAwaited) return; // Coming into view starts it again.
    const { data, ageS, newInS = 0, refusal, failure, isTimeout } = await get(this.#url);
    if (round !== this.#round) return;
    this.#timer = setTimeout(() => this.poll(), 1000 * (failure ? RETRY_S : Math.max(this.everyS, newInS)));
    this.#failures = failure ? this.#failures + 1 : 0;
    this.trouble = failure && (this.trouble || isTimeout || this.#failures >= FAILURES_MAX) ? failure : null;
    if (failure) return refresh();
    Object.assign(this, { data, refusal });
    this.#madeAt = Date.now() - ageS * 1000;
    const { isAwaited } = this;
    this.isAwaited = false;
    refresh({ isAwaited });
  }
}

async function get(url) {
  try {
    const response = await fetch(url, { signal: AbortSignal.timeout(PATIENCE_S * 1000) });
    const body = await response.json();
    const [ageS, newInS] = ["age", "x-refresh-after"].map((name) => Number(response.headers.get(name)));
    if (response.ok) return { data: body, ageS, newInS };
    return {
      [[400, 404].includes(response.status) ? "refusal" : "failure"]: body.error ?? `status ${response.status}`,
    };
  } catch (error) {
    return { failure: "the agent doesn't answer", isTimeout: error.name === "TimeoutError" };
  }
}
