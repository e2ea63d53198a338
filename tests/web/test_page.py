"""The page, in headless Chromium. Set PAGE_PICTURES to a folder to see what each test saw."""

import os
from pathlib import Path

import pytest
from playwright.sync_api import expect

from rackbank.clients import Failure
from tests.simulated import settled
from tests.web.browser import VIEWPORT, chromium
from tests.web.harness import ODD, LargeCluster, SimulatedAgent, add_samples, running, service_for

pytestmark = [pytest.mark.slow, pytest.mark.needs("chromium")]
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, request):
    """No script may fail, break the content security policy, or ask another host for anything."""
    faults, urls = [], []
    with browser.new_context(viewport=VIEWPORT) as context:
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Failed to load" in line.text or faults.append(line.text))
        page.on("request", lambda each: urls.append(each.url))
        yield page
        if folder := os.environ.get("PAGE_PICTURES"):
            page.screenshot(path=Path(folder, f"{request.node.name}.png"), full_page=True)
    assert not faults
    assert {url.split("/")[2].rpartition("@")[2].split(":")[0] for url in urls} == {"127.0.0.1"}


def crowded(second="/r2"):
    """Class c is due a tenth, and runs on one node of sixteen."""
    cluster = settled({"/r1": "r1n[1-8]", second: "r2n[1-8]"})
    cluster.demand("a", 8)
    cluster.demand("b", 8)
    cluster.demand("c", 8, "r2n1")
    cluster.run(20)
    return SimulatedAgent(cluster, "r1n2")


def serving(source, token_file=None, samples=3):
    service, access = service_for(source, token_file)
    add_samples(service, source, samples)
    return running(service, access)


def test_it_shows_the_cluster_and_follows_a_class_down_to_a_node(page):
    source = crowded()
    why = source.answer("Explain", service_class="c")
    with serving(source) as server:
        page.goto(server.url)
        expect(page.locator("#classes tbody button")).to_have_text(["a", "b", "c"])
        expect(page.locator("article .why").last).to_have_text(why["text"].replace("`", ""))
        assert page.locator("article path.usage").first.get_attribute("d").count("L") >= 2
        expect(page.locator(".tile b")).to_have_text(["100%", "100%"])
        expect(page.locator("#tree .line").first).to_contain_text(source.cluster.manager("/"))
        expect(page.locator("#events li").first).to_be_visible()

        page.get_by_role("button", name="c", exact=True).click()
        expect(page.locator("article h3")).to_have_text(["c", "a", "b"])
        expect(page.locator(".tile b").first).to_have_text("0%")
        page.locator(".tile").last.click()
        expect(page.locator(".tile")).to_have_count(8)
        expect(page.locator(".tile.hot span")).to_have_text(["r2n1"])
        page.locator("#back").click()
        expect(page.locator(".tile span")).to_have_text(["r1", "r2"])


def test_names_stay_text(page):
    source = crowded(f"/{ODD}")
    answer, author = source.answer, '<script>ran=1</script>\n"=1+1'
    event = {"time": 1e9, "kind": "<b>", "subject": "", "by": author, "text": "<i>Policy 2</i>"}
    source.answer = lambda request, **fields: answer(request, **fields) | {"events": [event]}
    with serving(source) as server:
        page.goto(server.url + "#class=%3Cscript%3E")
        expect(page.locator(".tile span", has_text="script")).to_have_text(ODD)
        expect(page.locator("#tree b", has_text="script")).to_have_text(ODD)
        expect(page.locator("#events .text")).to_have_text(f"<i>Policy 2</i> ({author})")
        page.locator(".tile", has_text="script").click()
        expect(page.locator(".domain")).to_have_text(f"/{ODD}")
        assert page.locator("main script, main img").count() == 0
        assert page.evaluate("window.ran") is None


def test_it_says_when_its_figures_are_stale_and_why(page):
    source = crowded()
    with serving(source) as server:
        page.goto(server.url)
        expect(page.locator("#freshness")).to_contain_text("Live")
        source.error = Failure("the tree has no root")
        expect(page.get_by_role("alert")).to_contain_text("stale: the tree has no root")
        source.error = None
        expect(page.get_by_role("alert")).to_be_hidden()
        server.stop()
        expect(page.get_by_role("alert")).to_contain_text("the agent doesn't answer")
        expect(page.locator("#classes.stale .age")).to_contain_text("s old")
        expect(page.locator("#classes tbody tr")).to_have_count(3)


def test_a_browser_gives_the_token_as_a_password(page, tmp_path):
    (tmp_path / "token").write_text("0123456789abcdef\n")
    with serving(crowded(), tmp_path / "token") as server:
        page.goto(server.url.replace("//", "//anyone:0123456789abcdef@"))
        expect(page.locator("#classes tbody tr")).to_have_count(3)


def test_it_stays_small_and_legible_at_ten_thousand_nodes(page):
    with serving(LargeCluster(), samples=900) as server:
        page.goto(server.url)
        expect(page.locator("#summary")).to_contain_text("alive9,960dead40")
        expect(page.locator(".tile")).to_have_count(250)
        expect(page.locator(".tile.silent")).to_have_count(1)
        expect(page.locator("#classes tbody tr")).to_have_count(320)
        expect(page.locator("article svg")).to_have_count(6)
        assert page.locator("*").count() < 5000
        sizes = page.evaluate("performance.getEntriesByType('resource').map(e => e.transferSize)")
        assert max(sizes) < 1_000_000
        tile, whole = (
            page.locator(".tile").first.bounding_box(),
            page.locator("body").bounding_box(),
        )
        assert min(tile["width"], tile["height"]) >= 12
        assert whole["height"] < 1.2 * VIEWPORT["height"]
        assert page.evaluate("document.documentElement.scrollWidth") == VIEWPORT["width"]

        row = page.locator("#tree summary").nth(2)  # The one in trouble comes first.
        expect(row).to_contain_text("row7")
        row.click()
        expect(page.locator("#tree summary").nth(3)).to_contain_text("r3no manager40 dead")
        page.locator("#filter").fill("team19/job1")
        expect(page.locator("#classes tbody tr")).to_have_count(6)
