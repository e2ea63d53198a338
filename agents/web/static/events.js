// What has happened, the latest first.

import { feed } from "./feed.js";
import { moment } from "./format.js";
import { card, note, title } from "./parts.js";
import { filterBox, filterText, table } from "./table.js";

const EVENTS_MAX = 500;

const COLUMNS = [
  { id: "time", label: "Time", style: "time", show: (time) => (time ? moment(time) : "Undated") },
  { id: "kind", label: "Kind", isText: true, style: "state" },
  { id: "text", label: "What", isText: true, style: "long" },
  { id: "by", label: "By", isText: true },
];

export function eventsView() {
  const log = feed("api/v1/events", { limit: EVENTS_MAX }, { everyS: 6 });
  const filter = filterText().toLowerCase();
  const matches = ({ kind, text, by }) => [kind, text, by].some((each) => each?.toLowerCase().includes(filter));
  const keyOf = ({ time, kind, text, by }) => [time, kind, text, by].join();
  const empty = filter ? "None matches." : "None yet.";
  return [
    title([], "Events"),
    card(
      { id: "events", title: `The latest ${EVENTS_MAX}`, tools: filterBox("Find an event"), wide: true },
      log,
      ({ events, whole }) => [
        !whole && note("The root didn't answer, so these are only this member's."),
        table({
          label: "events",
          columns: COLUMNS,
          rows: events.filter(matches).reverse(),
          keyOf,
          order: "-time",
          empty,
        }),
      ],
    ),
  ];
}
