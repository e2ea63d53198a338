// What has happened, the latest first.

import { feed } from "./feed.js";
import { moment } from "./format.js";
import { card, note, title } from "./parts.js";
import { filterBox, filterText, listingOf, table } from "./table.js";

const ORDER = "-time";

const COLUMNS = [
  { id: "time", label: "Time", style: "time", show: (time) => (time ? moment(time) : "Undated") },
  { id: "kind", label: "Kind", isText: true, style: "state" },
  { id: "text", label: "What", isText: true, style: "long" },
  { id: "by", label: "By", isText: true },
];

export function eventsView() {
  const listing = { ...listingOf(COLUMNS, ORDER), q: filterText() };
  const log = feed("page/events", {}, { everyS: 6, listing });
  const keyOf = ({ time, kind, text, by }) => [time, kind, text, by].join();
  const empty = listing.q ? "None matches." : "None yet.";
  return [
    title([], "Events"),
    card(
      { id: "events", title: "What has happened", tools: filterBox("Find an event"), wide: true },
      log,
      ({ events: rows, total, whole }) => [
        !whole && note("The root didn't answer, so these are only this member's."),
        table({ label: "events", columns: COLUMNS, rows, total, keyOf, order: ORDER, empty }),
      ],
    ),
  ];
}
