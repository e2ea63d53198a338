// Everything that the reader chooses is kept after the address's #, so a link shows the same view.

import { redraw } from "./redraw.js";

const choices = () => new URLSearchParams(location.hash.slice(1));

export const chosen = (key) => choices().get(key) ?? "";

// The choice, if it is one of an object's keys, or else the first of those. Anyone can type an address.
export const chosenFrom = (key, options) =>
  Object.hasOwn(options, chosen(key)) ? chosen(key) : Object.keys(options)[0];

// A link to a view with only these choices.
export function linkTo(wanted) {
  const given = Object.entries(wanted).filter(([, value]) => value);
  // After a bare #, the browser would scroll to the top.
  return `#${new URLSearchParams(given.length ? given : { view: "overview" })}`;
}

// A link to the present view, with some choices changed.
export const linkWith = (changes) => linkTo({ ...Object.fromEntries(choices()), ...changes });

// Changes choices without a step in the browser's history, as suits typing.
export function choose(changes) {
  location.replace(linkWith(changes));
  redraw();
}
