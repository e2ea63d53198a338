// The share tree as a table.

import { amount, html, lastOf, refill, styled } from "./elements.js";

const ROWS_MAX = 500;

// Below its target by more than a twentieth of that, and by more than noise.
export const isShort = (each, capacity) =>
  each.target - each.usage > Math.max(0.05 * each.target, 0.005 * capacity);

// The largest classes with their parents, in the tree's order. A parent is never the smaller.
function largest(classes) {
  const size = (each) => Math.max(each.target, each.usage);
  const kept = new Set([...classes].sort((a, b) => size(b) - size(a)).slice(0, ROWS_MAX));
  return classes.filter((each) => kept.has(each));
}

export function showClasses(section, shares, filter, selected, select) {
  const wanted = filter.trim().toLowerCase();
  const matching = shares.classes.filter((each) => each.name.toLowerCase().includes(wanted));
  const shown = largest(matching);
  const scale = Math.max(1e-9, ...shown.map((each) => Math.max(each.target, each.usage)));
  const rows = shown.map((each) => {
    const label = wanted ? each.name : lastOf(each.name);
    const name = html("button", { key: each.name, title: each.name }, label);
    name.ariaPressed = each.name === selected;
    const bar = html("div", { className: isShort(each, shares.capacity) ? "bar short" : "bar" });
    return html(
      "tr",
      { className: each.name === selected ? "selected" : "", onclick: () => select(each.name) },
      styled(html("td", {}, name), { "--depth": wanted ? 0 : each.name.split("/").length - 1 }),
      html("td", {}, styled(bar, { "--usage-part": each.usage / scale, "--target-part": each.target / scale })),
      ...[each.target, each.usage, each.demand].map((cpus) => html("td", {}, amount(cpus))),
    );
  });
  refill(section.querySelector("tbody"), rows);
  const more = matching.length - shown.length;
  const unused = (shares.templates ?? []).filter((each) => !each.instances).map((each) => each.name);
  const advice = more
    ? `And ${amount(more)} more; filter to find them.`
    : shown.length
      ? "In CPUs. Choose a class to see its charts and its racks."
      : wanted && "No class matches.";
  const templates = unused.length && `No instance now: ${unused.join(", ")}.`;
  section.querySelector(".note").textContent = [advice, templates].filter(Boolean).join(" ");
}
