// The tree of managers. Only open branches are built, and those with trouble in them come first.

import { h } from "./dom.js";
import { feed } from "./feed.js";
import { amount, groupBy, lastOf, parentOf } from "./format.js";
import { badge, card, marked, note } from "./parts.js";
import { redraw } from "./redraw.js";

const CHILDREN_MAX = 200;
const OPEN_ROWS = 16; // Branches start open while there are no more domains than this.
const opened = new Map(); // By domain, whether the reader has opened it.

const troublesIn = (row) => ["dead", "suspect"].filter((state) => row.states[state]);

export const managers = () => card({ id: "managers", title: "Managers" }, feed("page/tree", {}, { everyS: 15 }), tree);

function tree({ domains: [root, ...rest], unlisted }) {
  const childrenOf = groupBy(rest, (row) => parentOf(row.domain) || "/");

  function branch(row, isOnlyChild) {
    const children = childrenOf.get(row.domain) ?? [];
    if (!children.length && !row.absent.length) return h("div", { key: row.domain, class: "twig" }, line(row));
    const isOpen = opened.get(row.domain) ?? (isOnlyChild || rest.length < OPEN_ROWS);
    const onclick = (event) => {
      event.preventDefault();
      opened.set(row.domain, !isOpen);
      redraw();
    };
    const ordered = [...children].sort((a, b) => !!troublesIn(b).length - !!troublesIn(a).length);
    const inside = () => [
      row.absent.length > 0 && note(row.absent.map((member) => `${member.name} (${member.state})`).join(", ")),
      ordered.slice(0, CHILDREN_MAX).map((child) => branch(child, children.length === 1)),
      ordered.length > CHILDREN_MAX && note(`And ${amount(ordered.length - CHILDREN_MAX)} more.`),
    ];
    return h(
      "details",
      { key: row.domain, open: isOpen },
      h("summary", { onclick }, line(row)),
      isOpen && h("div", { class: "branches" }, inside()),
    );
  }
  return [
    branch(root, true),
    unlisted > 0 && note(`Members behind a manager that doesn't answer: ${amount(unlisted)}.`),
  ];
}

function line(row) {
  return h(
    "span",
    { class: "line" },
    h("b", {}, marked(lastOf(row.domain) || "/")),
    h("span", { class: "seat" }, row.manager ? `${row.manager}, term ${row.term}` : "no manager"),
    troublesIn(row).map((state) => badge(state, `${amount(row.states[state])} ${state}`)),
    h("span", { class: "count" }, `${amount(row.states.alive ?? 0)} alive`),
  );
}
