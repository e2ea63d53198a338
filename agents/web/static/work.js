// Jobs, leases and VMs: a list of each kind, and the details of one.

import { chosenFrom } from "./address.js";
import { h } from "./dom.js";
import { feed } from "./feed.js";
import { amount, bytes, count, cpuTime, duration, moment, since } from "./format.js";
import { absence, badge, bar, card, facts, link, marked, note, tabs, title, withCode } from "./parts.js";
import { filterBox, filterText, listingOf, table } from "./table.js";
import { CLASS_COLUMN, USER_COLUMN } from "./users.js";

const JOBS_ARE_OFF = "Jobs are off in this cluster. `enabled = true` under `[jobs]` in the policy turns them on.";

const STATE = { id: "state", label: "State", isText: true, style: "state", show: (_, row) => badge(row.state) };
const NODE = { id: "node", label: "Node", isText: true };
const MEMORY = { id: "memory", label: "Memory", show: bytes };
const WHY = { id: "reason", label: "Why", isText: true, style: "long", value: (row) => row.reason || row.failure };
const nameOf = (one) => ({
  id: "name",
  label: "Name",
  isText: true,
  value: (row) => row.name || row.id,
  show: (name, row) => link({ [one]: row.id }, name),
});
const ageFrom = (key) => ({ id: "age", label: "Age", value: (row) => Date.now() / 1000 - row[key], show: duration });
const owners = (row) => [
  ["User", link({ user: row.user }, marked(row.user))],
  ["Class", link({ class: row.class }, marked(row.class))],
];

function progress({ tasks, succeeded, failed, running }) {
  const parts = [
    ["succeeded", succeeded],
    ["failed", failed],
    ["running", running],
  ].map(([state, number]) => [state, number / tasks]);
  return h(
    "span",
    { class: "gauge" },
    bar(parts, "tasks"),
    h("span", {}, `${amount(succeeded + failed)} of ${amount(tasks)}`),
  );
}

const KINDS = {
  jobs: {
    name: "Jobs",
    heading: "Jobs that wait or run, and the latest that have ended",
    states: { "": "All", running: "Running", waiting: "Waiting", failed: "Failed", succeeded: "Succeeded" },
    columns: [
      nameOf("job"),
      STATE,
      { id: "id", label: "ID", isText: true, style: "id" },
      USER_COLUMN,
      CLASS_COLUMN,
      {
        id: "done",
        label: "Done",
        style: "gauged",
        value: (row) => (row.succeeded + row.failed) / row.tasks,
        show: (_, row) => progress(row),
      },
      { id: "failed", label: "Failed" },
      { id: "running", label: "Running" },
      ageFrom("submitted_at"),
      WHY,
    ],
    details: jobDetails,
  },
  leases: {
    name: "Leases",
    heading: "Programs that hold or want leases, such as Dask clusters",
    columns: [
      nameOf("lease"),
      USER_COLUMN,
      CLASS_COLUMN,
      { id: "leases", label: "Held" },
      { id: "waiting", label: "Waiting" },
      { id: "cpus", label: "CPUs" },
      MEMORY,
      ageFrom("submitted_at"),
      WHY,
    ],
    details: leaseDetails,
  },
  vms: {
    name: "VMs",
    heading: "Everyone's VMs",
    states: { "": "All", running: "Running", stopped: "Stopped" },
    columns: [
      nameOf("vm"),
      STATE,
      USER_COLUMN,
      CLASS_COLUMN,
      NODE,
      { id: "cores", label: "Cores" },
      MEMORY,
      ageFrom("created_at"),
      WHY,
    ],
    details: vmDetails,
  },
};

export function listView(kind) {
  const { name, heading, states, columns } = KINDS[kind];
  const listing = { ...listingOf(columns, ""), q: filterText(), state: states && chosenFrom("state", states) };
  const tools = [states && tabs("State", "state", states), filterBox("Find by name, ID or user")];
  const empty = listing.q || listing.state ? "None matches." : "There are none.";
  const all = feed(`api/v1/${kind}`, {}, { everyS: 4, listing });
  return [
    title([], name),
    card({ id: kind, title: heading, tools, wide: true }, all, (answer) => list(kind, answer, "", empty)),
  ];
}

// The jobs, leases and VMs of a user or a class. A kind that it has none of is left out.
export function workOf(whose) {
  return Object.keys(KINDS).map((kind) => {
    const listing = listingOf(KINDS[kind].columns, "", `${kind}-`);
    const own = feed(`api/v1/${kind}`, whose, { everyS: 20, listing });
    return (
      own.data?.total > 0 &&
      card({ id: kind, title: KINDS[kind].name, wide: true }, own, (answer) => list(kind, answer, `${kind}-`))
    );
  });
}

function list(kind, { enabled, total, is_partial: isPartial, [kind]: rows }, prefix, empty) {
  if (!enabled) return note(withCode(JOBS_ARE_OFF));
  const { name: label, columns } = KINDS[kind];
  return [
    table({ label, columns, rows, total, keyOf: (row) => row.id, prefix, empty }),
    isPartial && note("The root runs an earlier release, so only the latest jobs were searched."),
  ];
}

export function detailView(kind, id) {
  const one = feed(`api/v1/${kind}`, { id }, { everyS: 3 });
  const row = one.data?.[kind][0];
  const top = title([link({ view: kind }, KINDS[kind].name)], row?.name || id, row?.state && badge(row.state));
  if (!row) return [top, absence(one)];
  return [top, KINDS[kind].details(row, (id, heading, ...body) => card({ id, title: heading }, one, () => body))];
}

const when = (time) => `${moment(time)}, ${since(time)} ago`;
const why = (label, text) => text && h("p", { class: "why" }, h("b", {}, label), " ", withCode(text));

function jobDetails(job, box) {
  const tasks = ["succeeded", "failed", "running", "waiting"].map((state) =>
    badge(state, `${amount(job[state])} ${state}`),
  );
  const unlisted = job.failed - job.failed_tasks.length;
  return [
    box(
      "progress",
      "Progress",
      progress(job),
      h("p", { class: "badges" }, tasks),
      why(job.waiting ? "Why it waits:" : "Why:", job.reason),
    ),
    box(
      "about",
      "About",
      facts(
        ["ID", job.id],
        ...owners(job),
        ["A retry of", job.retry_of && link({ job: job.retry_of }, job.retry_of)],
        ["Submitted", when(job.submitted_at)],
        ["Ended tasks used", job.cpu_s > 0 && cpuTime(job.cpu_s)],
        ["Peak memory", job.peak_bytes > 0 && bytes(job.peak_bytes)],
        ["Master on", job.master],
        ["Stored on", job.holders.join(", ")],
      ),
    ),
    (job.failed > 0 || job.failure) &&
      box(
        "failures",
        count(job.failed, "failed task"),
        why("The first failure:", job.failure),
        h(
          "ul",
          { class: "numbers", "aria-label": "Numbers of the tasks that failed" },
          job.failed_tasks.map((task) => h("li", { key: task }, String(task))),
        ),
        unlisted > 0 && note(`And ${amount(unlisted)} more.`),
        note(withCode(`Its owner can see each cause with \`rackbank jobs ${job.id} --failed\`.`)),
      ),
  ];
}

function leaseDetails(held, box) {
  const parts = [["succeeded", held.leases / (held.leases + held.waiting || 1)]];
  const gauge = h(
    "span",
    { class: "gauge" },
    bar(parts, "tasks"),
    `${amount(held.leases)} of ${amount(held.leases + held.waiting)}`,
  );
  return [
    box("progress", "Leases held", gauge, why("Why it waits:", held.reason)),
    box(
      "about",
      "About",
      facts(
        ["ID", held.id],
        ...owners(held),
        ["CPUs", amount(held.cpus)],
        ["Memory", bytes(held.memory)],
        ["Opened", when(held.submitted_at)],
        ["Nodes", held.nodes.join(", ")],
      ),
    ),
  ];
}

function vmDetails(vm, box) {
  return box(
    "about",
    "About",
    why("Why:", vm.reason),
    facts(
      ["ID", vm.id],
      ...owners(vm),
      ["Node", vm.node],
      ["Cores", amount(vm.cores)],
      ["Memory", bytes(vm.memory)],
      ["Ports", vm.ports.map((port) => `${port.node} to ${port.guest}`).join(", ")],
      ["Accelerator", vm.accelerator],
      ["Created", when(vm.created_at)],
      ["Stored on", vm.holders.join(", ")],
    ),
  );
}
