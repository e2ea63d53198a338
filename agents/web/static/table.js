// A table that can be sorted by any column, and paged. On a phone, each row is a block.
//
// A column has an `id`, which is the key of its value in a row unless it has a function `value`; a
// `label`; and optionally a function to `show` the value. One that isn't `isText` holds figures.

import { choose, chosen, linkWith } from "./address.js";
import { h } from "./dom.js";
import { amount, inNaturalOrder } from "./format.js";
import { marked, note } from "./parts.js";

const PAGE_ROWS = 50;

export const filterText = () => chosen("filter").trim();

export function filterBox(label) {
  const oninput = (event) => choose({ filter: event.target.value, page: null });
  const attributes = { type: "search", maxlength: 200, placeholder: label, "aria-label": label };
  return h("input", { ...attributes, value: chosen("filter"), oninput });
}

// The reader's choice of order and page. `order` is a column's id, after a minus for the largest first.
// Where a view has several tables, the lesser ones have a `prefix` for their choices in the address.
export function listingOf(columns, order, prefix = "") {
  const asked = chosen(`${prefix}sort`);
  const sort = columns.some((column) => [column.id, `-${column.id}`].includes(asked)) ? asked : order;
  const page = Math.min(1e5, Math.max(1, parseInt(chosen(`${prefix}page`)) || 1));
  return {
    sort: sort.replace(/^-/, ""),
    order: sort[0] === "-" ? "desc" : "asc",
    offset: (page - 1) * PAGE_ROWS,
    limit: PAGE_ROWS,
  };
}

// With a `total`, the rows are one page that the agent has sorted. Without, they are all of them.
export function table({ label, columns, rows, total, keyOf, order = "", prefix = "", empty }) {
  const listing = listingOf(columns, order, prefix);
  const { offset, limit } = listing;
  const shown = total === undefined ? sorted(rows, columns, listing).slice(offset, offset + limit) : rows;
  total ??= rows.length;
  if (!total) return note(empty);
  const filter = prefix ? "" : filterText();
  const line = (row) =>
    h(
      "tr",
      { key: keyOf(row) },
      columns.map((column, at) => cell(column, row, filter, !at)),
    );
  const head = h(
    "tr",
    {},
    columns.map((column) => heading(column, listing, prefix)),
  );
  return [
    h("table", { "aria-label": label }, h("thead", {}, head), h("tbody", {}, shown.map(line))),
    (total > limit || offset > 0) && pager(label, offset, total, prefix),
  ];
}

const valueOf = (column, row) => (column.value ? column.value(row) : row[column.id]);
const styleOf = (column) => `${column.isText ? "text" : "figure"} ${column.style ?? ""}`.trim();

// Rows without a value come last in either direction.
function sorted(rows, columns, { sort, order }) {
  const column = columns.find((each) => each.id === sort);
  if (!column) return rows;
  const compare = column.isText ? inNaturalOrder : (a, b) => a - b;
  return [...rows].sort((one, other) => {
    const [a, b] = [valueOf(column, one), valueOf(column, other)];
    return a == null || b == null ? (a == null) - (b == null) : order === "asc" ? compare(a, b) : compare(b, a);
  });
}

function heading(column, { sort, order }, prefix) {
  const isSorted = sort === column.id;
  const isNextDescending = isSorted ? order === "asc" : !column.isText;
  const href = linkWith({ [`${prefix}sort`]: (isNextDescending ? "-" : "") + column.id, [`${prefix}page`]: null });
  const attributes = {
    key: column.id,
    scope: "col",
    class: styleOf(column),
    "aria-sort": isSorted && `${order}ending`,
  };
  return h("th", attributes, h("a", { href }, column.label));
}

function cell(column, row, filter, isFirst) {
  const value = valueOf(column, row);
  const show = column.show ?? (column.isText ? (text) => text : amount);
  const isBlank = value == null || value === "";
  const content = !isBlank && show(column.isText ? marked(value, filter) : value, row);
  const attributes = { key: column.id, class: styleOf(column), "data-label": column.label };
  return isFirst ? h("th", { ...attributes, scope: "row" }, content) : h("td", attributes, content);
}

function pager(label, offset, total, prefix) {
  const [page, pages] = [offset / PAGE_ROWS + 1, Math.ceil(total / PAGE_ROWS)];
  const turn = (to, text) => {
    const href = linkWith({ [`${prefix}page`]: Math.max(1, Math.min(pages, to)) });
    return h("a", { href, "aria-disabled": (to < 1 || to > Math.max(page, pages)) && "true" }, text);
  };
  const rows = `${amount(offset + 1)} to ${amount(Math.min(total, offset + PAGE_ROWS))} of ${amount(total)}`;
  return h(
    "nav",
    { class: "pager", "aria-label": `Pages of ${label}` },
    h("span", {}, offset < total ? rows : `There are only ${amount(total)}.`),
    turn(page - 1, "Previous"),
    turn(page + 1, "Next"),
  );
}
