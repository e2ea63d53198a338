// Picks the view that the address names, and draws it in the page's frame.

import { chosen, chosenFrom, linkTo } from "./address.js";
import { h, patch } from "./dom.js";
import { eventsView } from "./events.js";
import { dropUnreadFeeds } from "./feed.js";
import { nodesView } from "./nodes.js";
import { overview } from "./overview.js";
import { badge } from "./parts.js";
import { drawWith, redraw } from "./redraw.js";
import { classView, ownerView } from "./tenant.js";
import { usersView } from "./users.js";
import { detailView, listView } from "./work.js";

const VIEWS = {
  overview: ["Overview", overview],
  users: ["Users", usersView],
  jobs: ["Jobs", listView],
  leases: ["Leases", listView],
  vms: ["VMs", listView],
  nodes: ["Nodes", nodesView],
  events: ["Events", eventsView],
};

// A choice that names one thing opens its view, under one of the tabs above.
const SUBJECTS = {
  job: ["jobs", (id) => detailView("jobs", id)],
  lease: ["leases", (id) => detailView("leases", id)],
  vm: ["vms", (id) => detailView("vms", id)],
  user: ["users", (name) => ownerView("user", name)],
  namespace: ["overview", (name) => ownerView("namespace", name)],
  group: ["overview", (name) => ownerView("group", name)],
  account: ["overview", (name) => ownerView("account", name)],
  rack: ["nodes", nodesView],
  class: ["overview", classView],
};

const byId = (id) => document.getElementById(id);
let shownKey = null;

function chosenView() {
  const subject = !chosen("view") && Object.keys(SUBJECTS).find(chosen);
  if (subject) {
    const [tab, view] = SUBJECTS[subject];
    return { tab, key: `${subject} ${chosen(subject)}`, content: view(chosen(subject)) };
  }
  const tab = chosenFrom("view", VIEWS);
  return { tab, key: `${tab} ${chosen("rack")}`, content: VIEWS[tab][1](tab) };
}

function draw(isRefresh) {
  const { tab, key, content } = chosenView();
  const isNewView = key !== shownKey;
  patch(byId("main"), [h("div", { key, class: `view ${tab}` }, content)], isRefresh && !isNewView);
  const tabLink = ([view, [name]]) => h("a", { href: linkTo({ view }), "aria-current": view === tab && "page" }, name);
  patch(byId("views"), Object.entries(VIEWS).map(tabLink));
  drawFreshness(dropUnreadFeeds());

  const heading = document.querySelector("h1");
  document.title = `${heading.textContent} · rackbank`;
  // The link that led here is gone, so the keyboard starts again from the top of the view.
  if (isNewView && shownKey !== null && !byId("views").contains(document.activeElement)) heading.focus();
  shownKey = key;
}

function drawFreshness(feeds) {
  const trouble = feeds.find((each) => each.trouble)?.trouble;
  byId("main").ariaBusy = feeds.some((each) => each.isAwaited && !each.trouble);
  const hasAnswer = feeds.some((each) => each.data || each.refusal);
  patch(byId("freshness"), [
    trouble ? badge("dead", "Stale") : hasAnswer ? badge("alive", "Live") : badge("idle", "Loading"),
  ]);
  patch(byId("stale"), [trouble && h("p", {}, `These figures are stale: ${trouble}.`)]);
}

byId("skip").onclick = () => document.querySelector("h1").focus();
addEventListener("hashchange", redraw);
drawWith(draw);
redraw();
