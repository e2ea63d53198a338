"""The page while the cluster changes: a refresh disturbs nothing, and misses nothing."""

import itertools
import re

import pytest
from playwright.sync_api import expect

from rackbank.clients import Failure
from rackbank.sims.cluster.world import MachineErrors
from tests.simulated import racks, settled
from tests.web.browser import names, show
from tests.web.campus import Campus, serving
from tests.web.harness import LargeCluster, SimulatedAgent

pytestmark = [pytest.mark.slow, pytest.mark.needs("chromium")]

CLASSES = re.compile(r"/page/classes\?")
SELECTED = "getSelection().toString().trim()"
RECORD = """(selector) => {
  const note = () => seen.add(document.querySelector(selector).textContent);
  window.seen = new Set();
  const changes = { subtree: true, childList: true, characterData: true };
  new MutationObserver(note).observe(document, changes);
  note();
}"""


def shuffle_at_each_refresh(page):
    """Rotates the rows, and sets every usage to the number of the refresh."""
    numbers = itertools.count(1)

    def shuffle(route):
        data, number = route.fetch().json(), next(numbers)
        rows = [each | {"usage": number} for each in data["classes"]]
        first = number % len(rows) if rows else 0
        route.fulfill(json=data | {"classes": rows[first:] + rows[:first]})

    page.route(CLASSES, shuffle)


def wait_for_answers(page, count, route=CLASSES):
    for _ in range(count):
        page.wait_for_event("requestfinished", lambda request: route.search(request.url))


def test_a_click_that_spans_a_refresh_is_not_lost(page, campus):
    shuffle_at_each_refresh(page)
    show(page, campus.server)
    box = names(page, "classes").first.bounding_box()
    x, y = box["x"] + 5, box["y"] + box["height"] / 2
    page.mouse.move(x, y)
    page.mouse.down()
    pressed = page.evaluate("([x, y]) => document.elementFromPoint(x, y).textContent", [x, y])
    wait_for_answers(page, 3)
    page.mouse.up()
    expect(page.locator("h1")).to_have_text(pressed)


def test_a_refresh_keeps_selected_text_the_focus_and_the_scrolling(page, campus):
    shuffle_at_each_refresh(page)
    show(page, campus.server)
    row, other = (page.locator("tbody tr", has_text=name) for name in ("bio/bo", "chem/cy"))
    usage = other.locator("[data-label=Usage]")

    def refresh_twice():
        for _ in range(2):
            expect(usage).not_to_have_text(usage.text_content())

    for part in (row.locator("[data-label=Usage]"), row):
        part.evaluate("element => getSelection().selectAllChildren(element)")
        selected = page.evaluate(SELECTED)
        refresh_twice()
        assert page.evaluate(SELECTED) == selected != ""

    row.get_by_role("link").focus()
    scrolled = page.evaluate("scrollTo(0, 50), scrollY")
    refresh_twice()
    expect(row.get_by_role("link")).to_be_focused()
    assert page.evaluate("scrollY") == scrolled

    page.get_by_role("searchbox").press_sequentially("ce")
    page.keyboard.press("ArrowLeft")
    wait_for_answers(page, 2)
    page.keyboard.type("h")
    expect(page.get_by_role("searchbox")).to_have_value("che")


def test_a_mark_is_steady_under_noise_and_agrees_with_its_text(page):
    source = Campus(flaws=MachineErrors(noise=0.1))
    with serving(source) as server:
        show(page, server, "class=bio/ana")
        page.evaluate(RECORD, ".title .badge")
        for cpus in (30, 30, 0, 30, 2, 30):  # Pauses of a period, too.
            with source.lock:
                source.cluster.demand("bio/ana", cpus, "r2n1")
                source.cluster.run(1)
            wait_for_answers(page, 1, re.compile(r"/page/class\?"))
        assert page.evaluate("[...seen]") == ["short"]
        with source.lock:
            source.cluster.run(6)
        expect(page.locator(".why")).to_contain_text("that it is due, because")


def test_a_class_on_every_node_is_not_told_to_run_on_more(page):
    policy = '[classes.a]\nshare = 90\n[classes.b]\nshare = 10\nnode_min = "50%"\n'
    cluster = settled(racks(1, 4), policy=policy)
    cluster.demand("a", 8)
    cluster.demand("b", 8)
    cluster.run(20)
    with serving(SimulatedAgent(cluster, "r1n1")) as server:
        show(page, server, "class=a")
        expect(names(page, "nodes")).to_have_count(4)
        expect(page.locator(".why")).to_contain_text("node_min")
        expect(page.locator(".why")).not_to_contain_text("more nodes")


def test_a_filter_shows_the_whole_name_and_marks_what_matched(page):
    with serving(LargeCluster()) as server:
        show(page, server)
        page.get_by_role("searchbox").fill("M19/job1")
        expect(names(page, "classes")).to_have_count(6)
        expect(page.locator("tbody mark")).to_have_text(["m19/job1"] * 6)
        assert "team19/job14" in names(page, "classes").all_inner_texts()
        for cell in names(page, "classes").all():
            assert cell.evaluate("cell => cell.scrollWidth <= cell.clientWidth")


def test_a_link_shows_what_its_sender_saw(page, campus):
    def reopen():
        address = page.url
        page.goto("about:blank")
        page.goto(address)

    show(page, campus.server)
    page.get_by_role("searchbox").fill("bio/")
    page.get_by_role("link", name="Short", exact=True).click()
    for direction in ("ascending", "descending"):
        page.get_by_role("link", name="Class", exact=True).click()
        expect(page.locator("[aria-sort]")).to_have_attribute("aria-sort", direction)
    reopen()
    expect(page.get_by_role("searchbox")).to_have_value("bio/")
    expect(names(page, "classes")).to_have_text(["bio/di", "bio/ana"])

    show(page, campus.server, "view=nodes")
    page.get_by_role("link", name="Unmet demand").click()
    expect(page.locator(".tiles.unmet")).to_be_visible()
    page.locator(".tile").last.click()
    reopen()
    expect(page.locator("h1")).to_have_text("/r2")
    expect(page.locator("#map .note")).to_contain_text("Unmet demand, as a part of each node")


def test_a_dead_node_stays_and_a_healed_partition_is_an_event(page):
    source = Campus()
    cluster = source.cluster
    with serving(source) as server:
        show(page, server, "rack=/r2")
        expect(page.locator(".tile b")).to_have_count(4)
        with source.lock:
            cluster.members.kill(victim := cluster.seatless("/r2")[-1])
            cluster.sleep(20)
        expect(page.locator(".tile.gone")).to_have_text([f"{victim}dead"])
        expect(page.locator(".tile")).to_have_count(4)

        show(page, server, "view=events")
        with source.lock:
            cluster.partition([name for name in cluster.hosts if name.startswith("r2")])
            cluster.sleep(20)
            cluster.heal()
            cluster.periods_until(cluster.is_one_tree, 200)
            cluster.sleep(5)
        expect(page.locator("tbody .state", has_text="healed").first).to_be_visible()


def test_a_healthy_cluster_is_never_called_stale(page, campus):
    """Not for an answer that was long in the cache, a refused request, or a night's sleep."""
    answers = itertools.cycle([200, 503, 429, 200])

    def flaky(route):
        if (status := next(answers)) == 200:
            route.fulfill(json=route.fetch().json(), headers={"age": "55"})
        else:
            route.fulfill(status=status, json={"error": "try again"})

    page.route(CLASSES, flaky)
    show(page, campus.server)
    page.evaluate(RECORD, "#freshness")
    wait_for_answers(page, 4)
    page.evaluate("const now = Date.now; Date.now = () => now() + 8 * 3600e3")
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
    wait_for_answers(page, 4)
    assert page.evaluate("[...seen]") == ["Live"]


def test_it_says_when_its_figures_are_stale_and_why(page):
    source = Campus()
    with serving(source) as server:
        show(page, server, "view=users")
        source.error = Failure("the tree has no root")
        expect(page.get_by_role("alert")).to_contain_text("stale: the tree has no root")
        source.error = None
        expect(page.locator("#freshness")).to_have_text("Live")
        server.stop()
        expect(page.get_by_role("alert")).to_contain_text("the agent doesn't answer")
        expect(page.locator("#users.stale .age")).to_contain_text("s old")
        expect(names(page, "users")).to_have_count(6)
