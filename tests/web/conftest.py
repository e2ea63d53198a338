"""Fixtures for the page's tests. Set PAGE_PICTURES to a folder to see what each test saw."""

import os
from pathlib import Path

import pytest
from playwright.sync_api import expect

from rackbank.agents.web import routes, server
from tests.web.browser import DESKTOP, chromium
from tests.web.campus import Campus, serving

expect.set_options(timeout=30_000)

HURRY = """
const wait = setTimeout;
window.setTimeout = (run, ms, ...rest) => wait(run, ms >= 2000 ? ms / 10 : ms, ...rest);
"""
"""Makes the page poll ten times as often."""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def hurried():
    """Makes the service cache for less time, and allow for a page that polls so often."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(routes, "TTL_S_MIN", 0.1)
        patch.setattr(routes, "TTL_S_MAX", 0.1)
        patch.setattr(routes, "PAUSE_PER_COST", 0)
        patch.setattr(server, "REQUESTS_BURST", 10_000)
        yield


@pytest.fixture(scope="module")
def campus(hurried):
    """A campus with work and one dead node, which tests share and so mustn't change."""
    source = Campus().start_work()
    source.cluster.members.kill(source.cluster.seatless("/r2")[-1])
    source.cluster.sleep(20)
    with serving(source) as source.server:
        yield source


@pytest.fixture
def page(browser, hurried, request):
    """No script may fail, break the content security policy, or ask another host for anything."""
    faults, urls = [], []
    with browser.new_context(viewport=DESKTOP, timezone_id="UTC") as context:
        context.add_init_script(HURRY)
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Failed to load" in line.text or faults.append(line.text))
        page.on("request", lambda each: urls.append(each.url))
        yield page
        if folder := os.environ.get("PAGE_PICTURES"):
            page.screenshot(path=Path(folder, f"{request.node.name}.png"), full_page=True)
        page.unroute_all(behavior="ignoreErrors")
    assert not faults
    assert {url.split("/")[2].rpartition("@")[2].split(":")[0] for url in urls} == {"127.0.0.1"}
