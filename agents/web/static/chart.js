// A chart of usage and due over time. Its places are percentages, so it fits any width unmeasured.

import { h } from "./dom.js";
import { amount, clock, day, minute } from "./format.js";
import { note } from "./parts.js";
import { refreshNow } from "./redraw.js";

const TICKS_MAX = 4;
const TICK_STEPS_S = [10, 30, 60, 120, 300, 900, 1800, 3600, 7200, 21600, 43200, 86400, 172800];

let pointedTime = null; // The time whose figures the reader has asked for.

// `usage` and `due` have a value for each of `times`, or null where there is a gap.
export function chart(name, times, usage, due) {
  if (usage.filter((each) => each !== null).length < 2) return note("There are no figures for this time yet.");
  const [first, last] = [times[0], times.at(-1)];
  const top = roundedUp(Math.max(...usage, ...due) || 1);
  const x = (time) => ((time - first) / (last - first)) * 100;
  const y = (cpus) => 100 - (cpus / top) * 100;
  const runsOf = (values) => runs(values.map((cpus, at) => cpus !== null && [x(times[at]), y(cpus)]));
  const stroke = (run) => `M${run.join("L")}h0`;
  const area = (run) => `${stroke(run)}V100H${run[0][0]}Z`;

  const nearest = (time) =>
    times.reduce((best, each, at) => (Math.abs(each - time) < Math.abs(times[best] - time) ? at : best), 0);
  const at = nearest(pointedTime ?? times[usage.findLastIndex((each) => each !== null)]);
  const figure = (cpus) => (cpus === null ? "not recorded" : amount(cpus));
  const reading = `${day(times[at])}, ${clock(times[at])}: usage ${figure(usage[at])}, due ${figure(due[at])}`;
  const point = (time) => {
    pointedTime = time;
    refreshNow();
  };
  const onpointermove = (event) => {
    const { left, width } = event.currentTarget.getBoundingClientRect();
    point(first + ((event.clientX - left) / width) * (last - first));
  };

  const drawing = h(
    "svg",
    {
      role: "img",
      "aria-label": `Usage and due of ${name}, in CPUs`,
      onpointermove,
      onpointerdown: onpointermove,
      onpointerleave: () => point(null),
    },
    [0, top / 2, top].map((cpus) => [
      h("line", { class: "grid", x2: "100%", y1: `${y(cpus)}%`, y2: `${y(cpus)}%` }),
      h("text", { class: "y", x: -8, y: `${y(cpus)}%` }, amount(cpus)),
    ]),
    ticks(first, last).map(([time, text]) => h("text", { class: "x", x: `${x(time)}%`, y: "100%", dy: 18 }, text)),
    h("text", { class: "y axis", x: -8, y: -18 }, "CPUs"),
    h(
      "text",
      { class: "x axis", x: "50%", y: "100%", dy: 36 },
      `Time (${Intl.DateTimeFormat().resolvedOptions().timeZone})`,
    ),
    h(
      "svg",
      { viewBox: "0 0 100 100", preserveAspectRatio: "none" },
      h("path", { class: "area", d: runsOf(usage).map(area).join("") }),
      h("path", { class: "usage", d: runsOf(usage).map(stroke).join("") }),
      h("path", { class: "due", d: runsOf(due).map(stroke).join("") }),
      pointedTime !== null && h("path", { class: "cursor", d: `M${x(times[at])},0V100` }),
    ),
  );
  // Unseen, this gives the keyboard and screen readers what the pointer gets.
  const slider = h("input", {
    type: "range",
    max: times.length - 1,
    value: at,
    "aria-label": `Time to read from the chart of ${name}`,
    "aria-valuetext": reading,
    oninput: (event) => point(times[event.target.value]),
    onblur: () => (pointedTime = null),
  });
  const key = h("span", { class: "legend" }, h("i", { class: "usage" }), "usage", h("i", { class: "due" }), "due");
  return h(
    "figure",
    {},
    h("figcaption", {}, key, h("span", {}, reading)),
    h("div", { class: "plot" }, drawing, slider),
  );
}

// Round times in the reader's zone, with their labels.
function ticks(first, last) {
  const step = TICK_STEPS_S.find((each) => (last - first) / each <= TICKS_MAX) ?? TICK_STEPS_S.at(-1);
  const zoneS = new Date(last * 1000).getTimezoneOffset() * 60;
  const format = step < 60 ? clock : step < 86400 ? minute : day;
  const found = [];
  for (let time = Math.ceil((first - zoneS) / step) * step + zoneS; time <= last; time += step) found.push(time);
  return (found.length ? found : [first]).map((time) => [time, format(time)]);
}

// The stretches between gaps.
function runs(points) {
  const found = [[]];
  for (const point of points) point ? found.at(-1).push(point) : found.push([]);
  return found.filter((run) => run.length);
}

function roundedUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 1.2, 1.6, 2, 3, 4, 5, 6, 8, 10].find((step) => step * power >= value);
}
