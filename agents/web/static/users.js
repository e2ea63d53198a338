// Who is running what, as `rackbank top --by user` has it.

import { chosen } from "./address.js";
import { classesFeed, classTools, userTable } from "./classes.js";
import { feed } from "./feed.js";
import { amount, bytes } from "./format.js";
import { card, facts, link, marked, note, title } from "./parts.js";
import { filterBox, filterText, listingOf, table } from "./table.js";

const ORDER = "-usage";
const HIDDEN = "(hidden)";

export const CLASS_COLUMN = {
  id: "class",
  label: "Class",
  isText: true,
  show: (name, row) => link({ class: row.class }, name),
};
export const USER_COLUMN = {
  id: "user",
  label: "User",
  isText: true,
  show: (name, row) => link({ user: row.user }, name),
};

const USER_COLUMNS = [
  { id: "name", label: "User", isText: true, show: (name, row) => link({ user: row.name }, name) },
  CLASS_COLUMN,
  { id: "usage", label: "CPUs" },
  { id: "memory", label: "Memory", show: bytes },
  { id: "processes", label: "Processes" },
  { id: "nodes", label: "Nodes", value: (row) => row.nodes.length },
  {
    id: "commands",
    label: "Commands",
    isText: true,
    style: "long",
    value: (row) => row.programs.map((each) => each.command).join(", "),
  },
];

const COMMAND_COLUMNS = [
  { id: "command", label: "Command", isText: true, value: (row) => row.command ?? HIDDEN },
  USER_COLUMN,
  { id: "node", label: "Node", isText: true },
  { id: "pid", label: "PID", show: String },
  { id: "usage", label: "CPUs" },
  { id: "memory", label: "Memory", show: bytes },
];

export function usersView() {
  const [rack, name] = [chosen("rack"), filterText()];
  const listing = { ...listingOf(USER_COLUMNS, ORDER), q: name };
  const users = feed("api/v1/users", { of: rack }, { everyS: 10, listing });
  if (users.refusal && !rack) return [title([], "Users"), ownClasses()];
  const empty = name
    ? ["No user with processes matches. See ", link({ user: name }, "user ", marked(name)), "."]
    : "No user has processes.";
  return [
    rack ? title([link({ view: "users" }, "All users")], `Users in ${rack}`) : title([], "Users"),
    card(
      { id: "users", title: "Who is running what", tools: filterBox("Find a user"), wide: true },
      users,
      ({ users: rows, total, unanswered }) => [
        table({ label: "users", columns: USER_COLUMNS, rows, total, keyOf: (row) => row.name, order: ORDER, empty }),
        unanswered.length > 0 && note(`No answer came from ${unanswered.join(", ")}.`),
      ],
    ),
  ];
}

// A cluster can have too many nodes to read the processes of all. The root still sums each user's class.
function ownClasses() {
  const heading = { id: "users", title: "Users with a class of their own", tools: classTools(), wide: true };
  return card(heading, classesFeed({ kind: "user" }), (answer) => [
    userTable(answer),
    note(
      "Choose a user for their commands and memory. Each rack under ",
      link({ view: "nodes" }, "Nodes"),
      " also lists the users who share a class.",
    ),
  ]);
}

export function commandTable(rows) {
  const columns = COMMAND_COLUMNS.filter(
    (column) => column !== USER_COLUMN || new Set(rows.map((row) => row.user)).size > 1,
  );
  const keyOf = (row) => `${row.node} ${row.pid ?? row.user}`;
  return table({
    label: "commands",
    columns,
    rows,
    keyOf,
    order: ORDER,
    prefix: "command-",
    empty: "No command is running.",
  });
}

// What a user runs in classes that they share with others.
export function commandsOf(name) {
  return card(
    { id: "commands", title: "Commands", wide: true },
    feed("api/v1/users", { name }, { everyS: 10 }),
    ({ users: [user] }) => [
      user &&
        facts(
          ["Class", user.class && link({ class: user.class }, marked(user.class))],
          ["CPUs", amount(user.usage)],
          ["Memory", bytes(user.memory)],
          ["Nodes", amount(user.nodes.length)],
        ),
      commandTable(user?.commands ?? []),
    ],
  );
}
