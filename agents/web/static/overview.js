// The first screen: who is short, capped or hogging, and every class.

import { linkTo } from "./address.js";
import { chart } from "./chart.js";
import { classesFeed, classTable, classTools } from "./classes.js";
import { h } from "./dom.js";
import { feed } from "./feed.js";
import { amount, percent, sum } from "./format.js";
import { absence, badge, bar, card, facts, link, marked, sign, title, toneOf } from "./parts.js";

const CHARTS_MAX = 6;
// For each state: what its count means, what to say when that is 0, and a class's measure of it.
const TROUBLES = {
  short: {
    meaning: "short of their due",
    allWell: "No class that wants more is far under its due.",
    measure: (row) => [row.of_due, "of its due"],
  },
  capped: {
    meaning: "held by a cap",
    allWell: "No cap holds a class back.",
    measure: (row) => [row.usage / Math.max(row.usage, row.demand), "of demand"],
  },
  hogging: {
    meaning: "hogging",
    allWell: "No class takes far more than its part.",
    // A class that takes most of an otherwise quiet cluster is due all of that.
    measure: (row, capacity) =>
      row.of_due > 1.25 ? [row.of_due, "of its due"] : [row.usage / capacity, "of all CPUs"],
  },
};

export function overview() {
  const classes = classesFeed();
  if (!classes.data) return [title([], "Overview"), absence(classes)];
  return [
    title([], "Overview", summary(classes.data)),
    h(
      "div",
      { class: "troubles wide" },
      Object.keys(TROUBLES).map((state) => worst(state, classes.data)),
    ),
    card({ id: "classes", title: "Classes", tools: classTools(), wide: true }, classes, classTable),
    charts(classes.data),
  ];
}

function summary({ capacity, usage, counts, mode, nodes_by_mode: exceptions, members, policy }) {
  const absent = ["dead", "suspect", "unlisted"].filter((state) => members?.[state]);
  return facts(
    ["CPUs", amount(capacity)],
    ["In use", percent(capacity && usage / capacity)],
    ["Classes with work", amount(sum(Object.values(counts)) - counts.idle)],
    [
      "Members",
      members && [
        amount(members.alive ?? 0),
        absent.map((state) => link({ view: "nodes" }, badge(state, `${amount(members[state])} ${state}`))),
      ],
    ],
    ["Mode", Object.keys(exceptions ?? {}).length ? `${mode}, with exceptions` : mode],
    ["Policy", policy && `version ${policy}`],
  );
}

function worst(state, { counts, capacity, worst: lists }) {
  const { meaning, allWell, measure } = TROUBLES[state];
  const line = (row) => {
    const [part, ofWhat] = measure(row, capacity);
    const gauge = h(
      "span",
      { class: "gauge" },
      bar([[state, part || 0]]),
      h("span", {}, percent(part || 0)),
      h("small", {}, ofWhat),
    );
    return h("li", { key: row.name, title: row.summary }, link({ class: row.name }, marked(row.name)), gauge);
  };
  const headline = [
    sign(state),
    h("b", {}, amount(counts[state])),
    " ",
    counts[state] === 1 ? meaning.replace("their", "its") : meaning,
  ];
  return h(
    "section",
    { key: state, id: state, class: `card ${counts[state] ? toneOf(state) : "quiet"}` },
    h(
      "h2",
      {},
      h("a", { href: linkTo({ state }), onclick: () => document.getElementById("classes").scrollIntoView() }, headline),
    ),
    counts[state] ? h("ol", {}, lists[state].map(line)) : h("p", { class: "note" }, allWell),
  );
}

// A cluster of a few classes has room for a chart of each.
function charts({ counts, classes }) {
  const names = classes
    .filter((each) => each.leaf)
    .map((each) => each.name)
    .sort();
  if (!names.length || sum(Object.values(counts)) > CHARTS_MAX) return null;
  const series = feed("page/series", { class: names }, { everyS: 4 });
  return card({ id: "charts", title: "The last half hour", wide: true }, series, ({ times, classes: lines }) => {
    const one = ({ name, usage, target }) =>
      h(
        "div",
        { key: name },
        h("h3", {}, link({ class: name }, marked(name))),
        chart(name, times, usage, target),
      );
    return h("div", { class: "charts" }, lines.map(one));
  });
}
