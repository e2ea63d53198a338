// The map of racks, grouped by the domain above them, or of one rack's nodes. The dead stay on it.

import { chosen, chosenFrom, linkWith } from "./address.js";
import { h } from "./dom.js";
import { feed } from "./feed.js";
import { amount, groupBy, inNaturalOrder, lastOf, parentOf, percent } from "./format.js";
import { managers } from "./managers.js";
import { badge, card, link, marked, note, sign, tabs, title } from "./parts.js";
import { table } from "./table.js";

const TILES_MAX = 1000;
const GROUPS_MAX = 40;
const MEASURES = { usage: "Usage", unmet: "Unmet demand" };

const isGone = (row) => !["alive", "suspect"].includes(row.state);
const troubleOf = (row) => (row.state !== "alive" ? row.state : row.absent > 0 && `${amount(row.absent)} down`);
const liveOnly = (key) => (row) => (isGone(row) ? null : row[key]);

export function nodesView() {
  const [rack, name, measure] = [chosen("rack"), chosen("class"), chosenFrom("measure", MEASURES)];
  const map = feed("page/racks", { of: rack, class: name }, { everyS: 10 });
  const allRacks = linkWith({ view: "nodes", rack: null, sort: null, page: null });
  const trail = rack ? [h("a", { href: allRacks }, "All racks")] : [];
  const whose =
    name &&
    h(
      "span",
      {},
      "Only class ",
      link({ class: name }, marked(name)),
      ". ",
      h("a", { href: linkWith({ class: null }) }, "Show all classes"),
    );
  const heading = rack ? "Nodes" : "Racks";
  return [
    title(trail, rack || "Nodes", rack && link({ view: "users", rack }, "Users here"), whose),
    card({ id: "map", title: heading, tools: tabs("Measure", "measure", MEASURES) }, map, (answer) =>
      tiles(answer, measure),
    ),
    managers(),
    card({ id: "racks", title: `${heading} in figures`, wide: true }, map, list),
  ];
}

const rackLink = (row) => linkWith({ rack: row.name, sort: null, page: null });

function tiles({ by, rows, total }, measure) {
  const heatOf = (row) =>
    row.capacity > 0 ? Math.max(0, measure === "usage" ? row.usage : row.demand - row.usage) / row.capacity : 0;
  const ranked = [...rows].sort((a, b) => !!troubleOf(b) - !!troubleOf(a) || heatOf(b) - heatOf(a));
  const shown = ranked.slice(0, TILES_MAX).sort((a, b) => inNaturalOrder(a.name, b.name));
  // A small class would be pale everywhere on a scale that ran to the whole rack.
  const top = Math.max(0.1, Math.ceil(10 * Math.max(...shown.map(heatOf)) - 0.01) / 10);
  const tile = (row) => {
    const trouble = troubleOf(row);
    const attributes = { key: row.name, class: `tile${isGone(row) ? " gone" : ""}`, "--heat": heatOf(row) / top };
    return h(
      by === "rack" ? "a" : "div",
      { ...attributes, href: by === "rack" && rackLink(row) },
      marked(lastOf(row.name) || "/"),
      !isGone(row) && h("b", {}, percent(heatOf(row))),
      trouble && h("em", {}, sign("dead"), trouble),
    );
  };
  let groups = groupBy(shown, (row) => (by === "rack" ? parentOf(row.name) : ""));
  if (groups.size > GROUPS_MAX) groups = new Map([["", shown]]);
  const group = ([domain, members]) =>
    h(
      "div",
      { key: domain },
      domain && h("h3", {}, marked(domain)),
      h("div", { class: `tiles ${measure}` }, members.map(tile)),
    );
  return [
    [...groups].map(group),
    note(
      `${MEASURES[measure]}, as a part of each ${by}'s CPUs.`,
      by === "rack" && " Choose a rack for its nodes.",
      total > shown.length && ` These are the ${amount(shown.length)} of ${amount(total)} that are down or busiest.`,
    ),
  ];
}

function list({ by, rows }) {
  const columns = [
    {
      id: "name",
      label: by === "rack" ? "Rack" : "Node",
      isText: true,
      show: (name, row) => (by === "rack" ? h("a", { href: rackLink(row) }, name) : name),
    },
    {
      id: "state",
      label: "State",
      isText: true,
      style: "state",
      value: (row) => troubleOf(row) || "alive",
      show: (text, row) => badge(row.state === "alive" && row.absent ? "suspect" : row.state, text),
    },
    by === "rack" && { id: "members", label: "Members" },
    { id: "capacity", label: "CPUs", value: liveOnly("capacity") },
    { id: "usage", label: "Usage", value: liveOnly("usage") },
    { id: "demand", label: "Demand", value: liveOnly("demand") },
    {
      id: "busiest",
      label: "Busiest classes",
      isText: true,
      style: "long",
      value: (row) => row.busiest.map((each) => `${each.name} (${amount(each.usage)})`).join(", "),
    },
  ];
  return table({
    label: `${by}s`,
    columns: columns.filter(Boolean),
    rows,
    keyOf: (row) => row.name,
    order: "name",
    empty: "There are none.",
  });
}
