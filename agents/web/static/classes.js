// The table of classes, which the agent filters, sorts and pages.

import { chosenFrom } from "./address.js";
import { h } from "./dom.js";
import { feed } from "./feed.js";
import { amount, cpuTime, percent } from "./format.js";
import { badge, bar, link, marked, note, tabs } from "./parts.js";
import { filterBox, filterText, listingOf, table } from "./table.js";

const STATES = {
  "": "All",
  short: "Short",
  capped: "Capped",
  hogging: "Hogging",
  waiting: "Waiting",
  ok: "OK",
  idle: "Idle",
};
const ORDER = "worst";

// The due is at the middle of each bar, so a small class is as plain to read as a large one.
export const ofDue = (part, { state }) =>
  h("span", { class: "gauge" }, bar([[state, part / 2]], "to-due"), h("span", {}, percent(part)));
export const pastUse = (factor) => `×${amount(factor)}`;

const COLUMNS = [
  {
    id: "name",
    label: "Class",
    isText: true,
    show: (name, row) => [link({ class: row.name }, name), otherSpelling(row)],
  },
  { id: "state", label: "State", isText: true, style: "state", show: (_, row) => badge(row.state) },
  { id: "of_due", label: "Of its due", style: "gauged", show: ofDue },
  { id: "usage", label: "Usage" },
  { id: "due", label: "Due" },
  { id: "demand", label: "Demand" },
  { id: "past_use_factor", label: "Past use", show: pastUse, isOf: (_, answer) => answer.has_half_life },
  { id: "allowance_s", label: "Cap left", show: cpuTime, isOf: (row) => row.allowance_s !== null },
  { id: "running", label: "Running", isOf: (row) => row.running || row.waiting },
  { id: "waiting", label: "Waiting", isOf: (row) => row.running || row.waiting },
];

// The filter also finds an owner by the name that people use, which a class's name may escape.
const otherSpelling = ({ name, owner }) =>
  owner && !name.includes(owner) && h("small", {}, marked(owner, filterText()));

const OWNER_COLUMNS = [
  { id: "owner", label: "User", isText: true, show: (name, row) => link({ user: row.owner }, name) },
  ...COLUMNS,
];

// The feed of the classes `under` a parent, or of those that are made for a `kind` of owner, or of all.
export function classesFeed({ under, kind } = {}) {
  const order = listingOf(kind ? OWNER_COLUMNS : COLUMNS, ORDER);
  const listing = { ...order, q: filterText(), state: chosenFrom("state", STATES) };
  return feed("page/classes", { under, kind }, { everyS: 4, listing });
}

export const classTools = () => [tabs("State", "state", STATES), filterBox("Find a class or user")];

export const userTable = (answer) => classTable(answer, OWNER_COLUMNS);

export function classTable(answer, every = COLUMNS) {
  const { classes: rows, total } = answer;
  const { sort } = listingOf(every, ORDER);
  const columns = every.filter(({ id, isOf }) => !isOf || id === sort || rows.some((row) => isOf(row, answer)));
  const name = filterText();
  const empty = name
    ? [
        "No class with work matches. See ",
        link({ user: name }, "user ", marked(name)),
        " or ",
        link({ namespace: name }, "namespace ", marked(name)),
        ".",
      ]
    : "There are none now.";
  const unused = answer.templates.filter((each) => !each.instances).map((each) => each.name);
  return [
    table({ label: "classes", columns, rows, total, keyOf: (row) => row.name, order: ORDER, empty }),
    total > 0 && note("Amounts are CPUs. A class's due is what the policy gives it, up to what it wants."),
    unused.length > 0 && note(`No instance now: ${unused.join(", ")}.`),
  ];
}
