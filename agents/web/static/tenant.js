// The view of one class, and of the user, namespace, group or account that classes are made for.

import { chosen, chosenFrom, linkWith } from "./address.js";
import { chart } from "./chart.js";
import { classesFeed, classTable, classTools, ofDue, pastUse } from "./classes.js";
import { h } from "./dom.js";
import { feed } from "./feed.js";
import { amount, bytes, count, cpuTime, duration } from "./format.js";
import { absence, badge, bar, card, facts, link, marked, note, tabs, title, withCode } from "./parts.js";
import { table } from "./table.js";
import { commandsOf, commandTable } from "./users.js";
import { workOf } from "./work.js";

const SPANS = { hour: "Hour", day: "Day", week: "Week", live: "Live" };

const NODE_COLUMNS = [
  { id: "name", label: "Node", isText: true, show: (name, row) => link({ view: "nodes", rack: row.location }, name) },
  { id: "usage", label: "Usage" },
  { id: "demand", label: "Demand" },
  { id: "memory", label: "Memory", show: bytes },
];

export function classView(name) {
  const { data } = standingFeed(name);
  const parts = name.split("/").slice(0, -1);
  const parents = parts.map((part, at) => link({ class: parts.slice(0, at + 1).join("/") }, marked(part)));
  const owner =
    data?.owner && link({ [data.owner_kind]: data.owner }, `All of ${data.owner_kind} `, marked(data.owner));
  return [
    title([link({}, "Overview"), parents], name, data && badge(data.state), owner),
    panels(name, { class: name }),
  ];
}

export function ownerView(kind, name) {
  const owner = feed("page/owner", { kind, name }, { everyS: 30 });
  const classes = owner.data?.classes ?? [];
  const shown =
    classes.find((each) => each.name === chosen("class")) ??
    classes.find((each) => each.state !== "idle") ??
    classes[0];
  const state = shown && standingFeed(shown.name).data?.state;
  const tab = (each) =>
    h(
      "a",
      { key: each.name, href: linkWith({ class: each.name }), "aria-current": each === shown && "true" },
      marked(each.name),
    );
  const choice =
    classes.length > 1
      ? h("nav", { class: "tabs", "aria-label": "Class" }, classes.map(tab))
      : shown && h("span", {}, `A ${kind}, in class `, link({ class: shown.name }, marked(shown.name)));
  const top = title(
    [kind === "user" ? link({ view: "users" }, "Users") : link({}, "Overview")],
    name,
    state && badge(state),
    choice,
  );
  if (!owner.data) return [top, absence(owner)];
  if (shown) return [top, panels(shown.name, kind === "user" ? { user: name } : { class: shown.name })];
  return [
    top,
    h("p", { class: "wide" }, `No class of this ${kind}'s own has had work in the last week.`),
    kind === "user" && [commandsOf(name), workOf({ user: name })],
  ];
}

const standingFeed = (name) => feed("page/class", { name }, { everyS: 6 });

// `whose` picks the jobs and VMs to list.
function panels(name, whose) {
  const standing = standingFeed(name);
  if (!standing.data) return absence(standing);
  const work = feed("page/work", { class: name }, { everyS: 15 });
  const everywhere = link({ view: "nodes", class: name }, "On the map");
  const within = { id: "classes", title: "Classes within", tools: classTools(), wide: true };
  return [
    card({ id: "standing", title: "Now" }, standing, (row) => now(row, work.data)),
    history(name),
    !standing.data.leaf && card(within, classesFeed({ under: name }), classTable),
    card({ id: "nodes", title: "Nodes", tools: everywhere }, work, nodes),
    card({ id: "commands", title: "Busiest commands" }, work, ({ commands }) => commandTable(commands)),
    workOf(whose),
  ];
}

function now(row, work) {
  const left =
    row.allowance_s !== null &&
    h("span", { class: "gauge" }, bar([["ok", row.allowance_s / row.allowance_full_s]]), cpuTime(row.allowance_s));
  const over = row.max_over_s ? `, over ${duration(row.max_over_s)}` : "";
  const tasks = `${amount(row.running)} running, ${amount(row.waiting)} waiting`;
  const easing = row.past_use_s > 0 ? ` its share, for about ${duration(row.past_use_s)}` : " its share";
  return [
    h("p", { class: "why" }, withCode(row.text)),
    row.notes.filter((each) => !row.text.includes(each)).map((each) => note(withCode(each))),
    facts(
      ["Usage", count(row.usage, "CPU")],
      ["Due", count(row.due, "CPU")],
      ["Demand", count(row.demand, "CPU")],
      ["Of its due", row.of_due !== null && ofDue(row.of_due, row)],
      ["Past use", row.past_use_factor === 1 ? "No effect" : pastUse(row.past_use_factor) + easing],
      ["Cap", row.max === null ? "None" : count(row.max, "CPU") + over],
      ["Left of the cap", left],
      ["Memory", work?.memory != null && bytes(work.memory)],
      ["Memory limit", row.node_memory_max && `${row.node_memory_max} on each node`],
      ["Tasks and leases", row.running + row.waiting > 0 && tasks],
    ),
  ];
}

function history(name) {
  const span = chosenFrom("span", SPANS);
  const heading = { id: "history", title: "Usage and due", tools: tabs("Span", "span", SPANS) };
  if (span === "live") {
    const series = feed("page/series", { class: name }, { everyS: 4 });
    return card(heading, series, ({ times, classes: [line] }) => chart(name, times, line.usage, line.target));
  }
  return card(heading, feed("page/history", { class: name, span }, { everyS: 30 }), (past) => [
    chart(name, past.times, past.usage, past.due),
    note(`It used ${cpuTime(past.cpu_hours * 3600)} in the last ${span}.`),
  ]);
}

function nodes({ nodes: rows, node_count: total, is_partial: isPartial, unanswered }) {
  return [
    table({
      label: "nodes",
      columns: NODE_COLUMNS,
      rows,
      keyOf: (row) => row.name,
      order: "-usage",
      prefix: "node-",
      empty: "It runs on no node now.",
    }),
    total > rows.length && note(`These are the busiest of ${count(total, "node")}.`),
    isPartial && note("Only its busiest racks were asked, so memory and commands cover only those."),
    unanswered.length > 0 && note(`No answer came from ${unanswered.join(", ")}.`),
  ];
}
