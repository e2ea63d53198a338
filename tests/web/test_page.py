"""What each view of the page shows, in headless Chromium."""

import re
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from tests.scheduling.cluster import need
from tests.simulated import racks, settled
from tests.web.browser import DESKTOP, fact, names, show
from tests.web.campus import ANA, Campus, serving
from tests.web.harness import ODD, LargeCluster, SimulatedAgent, running, service_for
from tests.web.many_tenants import ManyTenants

pytestmark = [pytest.mark.slow, pytest.mark.needs("chromium")]


def view(page, name):
    page.get_by_role("navigation", name="Views").get_by_role("link", name=name).click()


def test_the_first_screen_names_who_is_short_capped_and_hogging(page, campus):
    show(page, campus.server)
    expect(page.locator(".troubles h2")).to_have_text(
        ["2 short of their due", "1 held by a cap", "1 hogging"]
    )
    assert sorted(page.locator("#short li a").all_inner_texts()) == ["bio/ana", "bio/di"]
    expect(page.locator("#short li").first).to_have_text(re.compile(r"[34]\d%of its due"))
    satisfied = page.locator("#classes tr", has_text="k8s/team-web")
    expect(satisfied.locator(".gauge")).to_have_text(re.compile(r"(9\d|10\d)%"))
    expect(page.locator("#capped li")).to_have_text(re.compile("chem/cy3[78]%of demand"))
    expect(page.locator("#hogging li a")).to_have_text(["bio/bo"])
    expect(fact(page, "Members")).to_have_text("71 dead")

    page.locator("#capped h2 a").click()
    expect(names(page, "classes")).to_have_text(["chem/cy"])


def test_a_thousand_tenants_are_counted_sorted_and_paged(page):
    """Each is due a thousandth of the cluster, and the 700 that crowd one node are short."""
    policy = '[classes."{user}"]\n'
    cluster = settled(racks(1, 4), policy=policy, cpus=4, encrypted=False)
    for number in range(1000):
        cluster.demand(f"u{number}", 1, "r1n1" if number < 700 else f"r1n{2 + number % 3}")
    cluster.run(8)
    with serving(SimulatedAgent(cluster, "r1n1")) as server:
        show(page, server)
        expect(page.locator("#short h2")).to_have_text("700 short of their due")
        expect(page.locator("#hogging h2")).to_have_text("300 hogging")
        expect(page.locator("#short li")).to_have_count(5)
        expect(page.locator("#short li").last).to_be_in_viewport()
        expect(page.locator(".pager span")).to_have_text("1 to 50 of 1,000")

        page.get_by_role("link", name="Class", exact=True).click()
        expect(names(page, "classes")).to_have_text([f"u{n}" for n in range(50)])
        page.get_by_role("link", name="Next").click()
        expect(names(page, "classes").first).to_have_text("u50")
        page.get_by_role("link", name="Class", exact=True).click()
        expect(names(page, "classes").first).to_have_text("u999")


@pytest.mark.parametrize("choices", ["", "view=users", "view=jobs"])
def test_every_column_sorts_both_ways(page, campus, choices):
    show(page, campus.server, choices)
    for column, heading in enumerate(page.locator("thead th").all(), 1):
        for direction in ("descending", "ascending")[:: 1 if is_figure(heading) else -1]:
            heading.locator("a").evaluate("link => link.click()")
            expect(heading).to_have_attribute("aria-sort", direction)
            expect(page.locator("main")).to_have_attribute("aria-busy", "false")
            texts = page.locator(f"tbody tr > :nth-child({column})").all_text_contents()
            if heading.text_content() not in ("State", "Memory", "Done", "Age", "Why"):
                values = [number_in(t) if is_figure(heading) else t for t in texts if t]
                assert values == sorted(values, reverse=direction == "descending"), texts


def is_figure(heading):
    return "figure" in heading.get_attribute("class")


def number_in(text):
    return float(re.search(r"[\d.]+", text.replace(",", ""))[0])


def test_a_user_has_a_view_of_their_own(page, campus):
    show(page, campus.server, "view=users")
    page.get_by_role("link", name="ana", exact=True).click()
    expect(page.locator("h1")).to_have_text("ana")
    expect(page.locator(".title .badge")).to_have_text("short")
    expect(page.locator(".why")).to_contain_text("bio/ana")
    expect(fact(page, "Past use")).to_have_text(re.compile(r"×1\.\d+ its share"))
    expect(fact(page, "Memory")).to_have_text("2G")
    expect(fact(page, "Memory limit")).to_have_text("25% on each node")
    expect(names(page, "nodes")).to_have_text(["r2n1"])
    expect(names(page, "commands")).to_have_text(["python3"])
    expect(names(page, "jobs")).to_have_text(["sleep"])
    expect(names(page, "vms")).to_have_text(["notebook"])

    # The past has three stretches of work: just now, five hours ago, and three days ago.
    for span, stretches in {"Hour": 1, "Day": 2, "Week": 3}.items():
        page.get_by_role("link", name=span).click()
        expect(page.locator("#history .note")).to_contain_text(f"in the last {span.lower()}")
        for line in ("usage", "due"):
            drawn = re.compile(f"^(M[^M]+){{{stretches}}}$")
            expect(page.locator(f"path.{line}")).to_have_attribute("d", drawn)


def test_a_namespace_a_cap_a_parent_and_an_idle_user(page, campus):
    show(page, campus.server, "namespace=team-web")
    expect(fact(page, "Usage")).to_have_text(re.compile(r"[67](\.\d+)? CPUs"))
    expect(names(page, "nodes")).to_have_count(7)

    show(page, campus.server, "user=eve")
    expect(fact(page, "Cap")).to_have_text("1 CPU, over 7 d")
    expect(fact(page, "Left of the cap")).to_have_text("168 CPU-hours")

    page.get_by_role("link", name="chem/eve").first.click()
    page.locator(".trail").get_by_role("link", name="chem").click()
    expect(names(page, "classes")).to_have_text(["chem/cy", "chem/eve"])

    show(page, campus.server, "filter=zoe")
    page.get_by_role("link", name="user zoe").click()
    expect(page.locator("main")).to_contain_text("No class of this user's own has had work")

    show(page, campus.server, "namespace=team-idle")
    expect(page.locator(".title .badge")).to_have_text("idle")

    show(page, campus.server, "class=nothing")
    expect(page.locator("main")).to_contain_text("There is no class")


def test_jobs_show_progress_why_they_wait_and_which_tasks_failed(page, campus):
    show(page, campus.server, "view=jobs")
    expect(page.locator("tbody .state")).to_have_text(["running", "failed"])
    page.get_by_role("link", name="Failed").first.click()
    expect(names(page, "jobs")).to_have_count(1)
    page.get_by_role("link", name="sleep").click()
    expect(page.locator("#progress .gauge")).to_have_text("8 of 8")
    expect(page.locator("#progress .badge")).to_have_text(
        ["6 succeeded", "2 failed", "0 running", "0 waiting"]
    )
    expect(page.locator("#failures li")).to_have_text(["2", "5"])
    expect(page.locator("#failures .why")).to_contain_text("exited with 1")

    show(page, campus.server, f"job={campus.waiting_job}")
    expect(page.locator(".why")).to_contain_text("Why it waits: the cluster is full")
    assert "86400" not in page.content(), "a job's arguments are its owner's"

    page.get_by_role("link", name="ci", exact=True).click()
    expect(page.locator(".title .badge")).to_have_text("ok")
    expect(page.locator(".why")).not_to_contain_text("idle")


def test_users_are_listed_on_a_cluster_too_large_to_read_every_node(page):
    with running(*service_for(ManyTenants(users_per_lab=3))) as server:
        show(page, server, "view=users&sort=-usage")
        expect(names(page, "users").first).to_have_text("user0x2")
        expect(page.locator(".pager span")).to_have_text("1 to 50 of 60")
        page.get_by_role("link", name="user0x2", exact=True).click()
        expect(page.locator(".why")).to_contain_text("lab0/user0x2 is hogging")


def test_a_link_to_a_rack_leads_back_to_the_map(page, campus):
    show(page, campus.server, "rack=/r2")
    page.get_by_role("link", name="All racks").click()
    expect(page.locator("h1")).to_have_text("Nodes")


def test_leases_and_vms_have_lists_and_details(page, campus):
    show(page, campus.server, "view=leases")
    names(page, "leases").get_by_role("link").click()
    expect(page.locator("#progress .gauge")).to_have_text("2 of 2")
    expect(fact(page, "Memory")).to_have_text("2G")

    view(page, "VMs")
    page.get_by_role("link", name="notebook").click()
    expect(page.locator(".title .badge")).to_have_text("running")
    expect(fact(page, "Class")).to_have_text("bio/ana")
    assert "/disk" not in page.content(), "a VM's paths are its owner's"


def test_a_small_cluster_without_jobs_has_charts_and_takes_a_token(page, tmp_path):
    cluster = settled(racks(1, 2))
    cluster.demand("a", 8)
    cluster.run(4)
    (tmp_path / "token").write_text("0123456789abcdef\n")
    with serving(SimulatedAgent(cluster, "r1n2"), tmp_path / "token") as server:
        page.goto(server.url.replace("//", "//anyone:0123456789abcdef@"))
        expect(page.locator("#charts h3")).to_have_text(["a", "b", "c"])
        expect(page.locator("figcaption").first).to_contain_text("usage 16, due 16")
        view(page, "Jobs")
        expect(page.locator("#jobs")).to_contain_text("Jobs are off")


def test_the_map_follows_a_class_down_to_a_node(page, campus):
    show(page, campus.server, "class=bio/ana")
    page.get_by_role("link", name="On the map").click()
    expect(page.locator(".tile b")).to_have_text(["0%", re.compile(r"1\d%")])
    expect(page.locator("#managers .line").first).to_contain_text(campus.cluster.manager("/"))
    page.locator(".tile").last.click()
    expect(page.locator(".tile b")).to_have_text([re.compile(r"[345]\d%"), "0%", "0%"])
    page.get_by_role("link", name="All racks").click()
    expect(page.locator(".tile bdi")).to_have_text(["r1", "r2"])


def test_names_stay_text(page):
    source = Campus({"/r1": "r1n[1-3]", f"/{ODD}": "r2n[1-2]"})
    source.command, user = ODD, "<img src=x onerror=ran=1>&amp;#"
    job = source.cluster.submit(need("bio"), user=ANA)
    answer = source.answer

    def with_odd_names(request, **fields):
        if "search" in fields:  # The root knows the job by its plain name.
            fields["search"] = fields["search"] | {"text": ""}
        data = answer(request, **fields)
        event = {"time": 1e9, "kind": "<b>", "subject": "", "by": user, "text": ODD}
        jobs = [each | {"name": ODD, "user": user, "reason": ODD} for each in data.get("jobs", ())]
        return data | {"events": [event], "jobs": jobs}

    source.answer = with_odd_names
    with serving(source) as server:
        for choices, place, text in [
            ({"view": "jobs", "filter": "<script>"}, "#jobs tbody th", ODD),
            ({"job": job}, "h1", ODD),
            ({"user": user}, "h1", user),
            ({"class": "bio/ana"}, "#commands tbody th", ODD),
            ({"view": "users"}, "tbody .long", ODD),
            ({"view": "events"}, "tbody .long", ODD),
            ({"rack": f"/{ODD}"}, "h1", f"/{ODD}"),
            ({"class": ODD}, "h1", ODD),
            ({"view": "__proto__", "sort": "(", "page": "-1", "filter": "[\\"}, "h1", "Overview"),
        ]:
            show(page, server, urlencode(choices))
            expect(page.locator(place).first).to_have_text(text)
            assert page.locator("main script, main img").count() == 0
        assert page.evaluate("window.ran") is None


def test_it_stays_small_at_ten_thousand_nodes(page):
    with serving(LargeCluster()) as server:
        show(page, server, "view=nodes")
        expect(page.locator(".tile")).to_have_count(250)
        expect(page.locator(".tile.gone")).to_have_text(["r3dead"])
        assert page.locator("*").count() < 5000
        sizes = page.evaluate("performance.getEntriesByType('resource').map(e => e.transferSize)")
        assert max(sizes) < 1_000_000
        assert page.evaluate("document.documentElement.scrollWidth") == DESKTOP["width"]

        row = page.locator("#managers summary").nth(2)  # The one in trouble comes first.
        expect(row).to_contain_text("row7")
        row.click()
        expect(page.locator("#managers summary").nth(3)).to_contain_text("r3no manager40 dead")
