// The pieces that views are made of: cards, facts, badges, bars and links.

import { chosenFrom, linkTo, linkWith } from "./address.js";
import { h } from "./dom.js";
import { duration, sentence } from "./format.js";

const AGE_SHOWN_FROM_S = 20;

// Each tone has a sign of its own, so that it needs no colour.
const SIGNS = { short: "▼", hogging: "▲", capped: "■", waiting: "◔", good: "●", done: "✓", bad: "✕", quiet: "○" };
const TONES = {
  short: ["short", "suspect"],
  hogging: ["hogging"],
  capped: ["capped"],
  waiting: ["waiting", "starting", "migrating"],
  good: ["ok", "running", "alive"],
  done: ["succeeded"],
  bad: ["failed", "dead", "silent", "unreachable", "unlisted"],
};

export const toneOf = (state) => Object.keys(TONES).find((tone) => TONES[tone].includes(state)) ?? "quiet";
export const sign = (state) => h("span", { class: "sign", "data-sign": SIGNS[toneOf(state)], "aria-hidden": "true" });
export const badge = (state, text = state) => h("span", { class: `badge ${toneOf(state)}` }, sign(state), text);

export const note = (...text) => h("p", { class: "note" }, text);
export const link = (choices, ...text) => h("a", { href: linkTo(choices) }, text);

// An explanation puts commands between backticks.
export const withCode = (text) => text.split("`").map((part, at) => (at % 2 ? h("code", {}, part) : part));

// A name, whole, with what matched the filter marked. It can't reverse the text that follows it.
export function marked(name, filter = "") {
  const pattern = new RegExp(
    `(${filter.replace(/[^\p{L}\p{N}]/gu, (each) => `\\u{${each.codePointAt(0).toString(16)}}`)})`,
    "iu",
  );
  const parts = filter ? String(name).split(pattern) : [String(name)];
  return h(
    "bdi",
    {},
    parts.map((part, at) => (at % 2 ? h("mark", {}, part) : part)),
  );
}

// A titled box. `body` makes its content from the feed's answer, once there is one.
export function card({ id, title, tools, wide = false }, feed, body) {
  const age = (feed.trouble || feed.ageS >= AGE_SHOWN_FROM_S) && feed.data && `${duration(feed.ageS)} old`;
  return h(
    "section",
    { key: id, id, class: `card${wide ? " wide" : ""}${feed.trouble ? " stale" : ""}` },
    h("div", { class: "heading" }, h("h2", {}, title), h("span", { class: "age" }, age), tools),
    feed.data ? body(feed.data) : absence(feed),
  );
}

// What stands in for a feed's answer until there is one.
export const absence = ({ refusal, trouble }) =>
  note(refusal || trouble ? withCode(sentence(refusal ?? trouble)) : "Loading…");

// Takes [name, value] pairs, and leaves out those without a value.
export function facts(...pairs) {
  const fact = ([name, value]) => h("div", { key: name }, h("dt", {}, name), h("dd", {}, value));
  return h("dl", { class: "facts" }, pairs.filter(([, value]) => value).map(fact));
}

// Links that set one choice to each key of `options`. The first is the default.
export function tabs(label, key, options) {
  const tab = ([value, text]) => {
    const href = linkWith({ [key]: value, page: null });
    return h("a", { key: value, href, "aria-current": value === chosenFrom(key, options) && "true" }, text);
  };
  return h("nav", { class: "tabs", "aria-label": label }, Object.entries(options).map(tab));
}

// A bar of [state, part of its length] pairs. Text beside it always gives the same figures.
export function bar(parts, style = "") {
  const fill = ([state, part]) => h("i", { class: toneOf(state), "--part": Math.min(1, part) });
  return h("span", { class: `bar ${style}`, "aria-hidden": "true" }, parts.map(fill));
}

// The top of a view: the way back, its title, and what goes beside that.
export function title(trail, name, ...beside) {
  return h(
    "div",
    { class: "title wide" },
    trail.length > 0 && h("nav", { class: "trail", "aria-label": "Above this view" }, trail),
    h("h1", { tabindex: -1 }, marked(name)),
    beside,
  );
}
