"""The page on a phone, by keyboard and without colour, and as axe-core judges it."""

import pytest
from axe_playwright_python.base import AXE_SCRIPT
from playwright.sync_api import expect

from tests.web.browser import DESKTOP, PHONE, names, show

pytestmark = [pytest.mark.slow, pytest.mark.needs("chromium")]

CUT_OFF = """() => [...document.querySelectorAll("header *, main *")]
  .filter((each) => !each.closest("svg, #skip, input") && each.checkVisibility())
  .filter((each) => {
    const { left, right } = each.getBoundingClientRect();
    const isClipped = each.clientWidth && each.scrollWidth > each.clientWidth + 1;
    return left < 0 || right > innerWidth || (isClipped && each.textContent);
  })
  .map((each) => each.outerHTML.slice(0, 200))"""
VIOLATIONS = """async () => (await axe.run({ resultTypes: ["violations"] })).violations
  .map((each) => [each.id, each.nodes.map((node) => node.html)])"""
HAS_FOCUS_RING = """() => {
  const focused = document.activeElement;
  const style = getComputedStyle(focused.closest(".plot") ?? focused);
  focused.wasReached = true;
  return style.outlineStyle !== "none" && parseFloat(style.outlineWidth) >= 2;
}"""
CONTROLS = "a, button, input, summary"


def every_view(campus):
    (vm,) = campus.answer("ListVms")["vms"]
    (lease,) = campus.answer("ListJobs", limit=9)["leases"]
    lists = (f"view={each}" for each in ("users", "jobs", "leases", "vms", "nodes", "events"))
    details = f"job={campus.failed_job}", f"vm={vm['id']}", f"lease={lease['id']}"
    return "", "filter=an", "user=ana", "class=chem", "rack=/r2&measure=unmet", *lists, *details


@pytest.mark.parametrize(("size", "scheme"), [(DESKTOP, "light"), (PHONE, "dark")])
def test_every_view_fits_and_passes_the_accessibility_checker(page, campus, size, scheme):
    page.set_viewport_size(size)
    page.emulate_media(color_scheme=scheme)
    show(page, campus.server)
    page.evaluate(AXE_SCRIPT)
    found = {}
    for choices in every_view(campus):
        show(page, campus.server, choices)
        if faults := page.evaluate(CUT_OFF) + page.evaluate(VIOLATIONS):
            found[choices] = faults
    assert not found


def test_a_phone_shows_the_three_counts_at_once_and_long_names_whole(page, campus):
    page.set_viewport_size(PHONE)
    show(page, campus.server)
    for count in page.locator(".troubles h2").all():
        expect(count).to_be_in_viewport(ratio=1)
    assert names(page, "classes").first.bounding_box()["width"] > PHONE["width"] / 2

    show(page, campus.server, f"user={'w' * 60}")
    expect(page.locator("h1")).to_have_text("w" * 60)
    assert not page.evaluate(CUT_OFF)


@pytest.mark.parametrize("choices", ["filter=ana", "class=chem/cy", "view=nodes"])
def test_the_tab_key_reaches_every_control_and_shows_where_it_is(page, campus, choices):
    show(page, campus.server, choices)
    for _ in range(page.locator(CONTROLS).count()):
        page.keyboard.press("Tab")
        assert page.evaluate(HAS_FOCUS_RING), page.evaluate("document.activeElement.outerHTML")
    unreached = "controls => controls.filter(each => !each.wasReached).map(each => each.outerHTML)"
    assert not page.locator(CONTROLS).evaluate_all(unreached)


def test_the_keyboard_opens_a_class_and_reads_its_chart(page, campus):
    show(page, campus.server)
    page.locator("#capped li a").press("Enter")
    expect(page.locator("h1")).to_have_text("chem/cy")
    expect(page.locator("h1")).to_be_focused()

    expect(page.locator("svg .axis")).to_have_text(["CPUs", "Time (UTC)"])
    expect(page.locator("svg .y:not(.axis)")).to_have_count(3)
    assert page.locator("svg .x:not(.axis)").count() >= 3
    expect(page.locator("figcaption")).to_contain_text("usage 3, due 3")
    page.get_by_role("slider").press("Home")
    expect(page.locator("figcaption")).to_contain_text("usage not recorded")


def test_each_state_has_a_word_and_a_sign_besides_its_colour(page, campus):
    show(page, campus.server)
    signs = page.locator("#classes .badge").evaluate_all(
        "badges => badges.map(each => [each.textContent, each.firstChild.dataset.sign])"
    )
    assert dict(signs).keys() == {"short", "hogging", "capped", "ok"}
    assert len({*dict(signs).values()}) == 4

    show(page, campus.server, "class=chem/cy")
    expect(page.locator("path.due")).to_have_css("stroke-dasharray", "5px, 4px")
