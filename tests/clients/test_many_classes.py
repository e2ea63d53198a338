"""`shares`, `top` and `status` with a thousand instances, on a simulated cluster."""

import json
import re

import pytest
from click.testing import CliRunner

from rackbank.clients import cli
from rackbank.clients import cluster as cluster_module
from rackbank.common.amounts import format_cpus, format_part
from rackbank.hierarchy.queries import shares
from rackbank.hierarchy.wire.codec import REPLIES
from rackbank.hierarchy.wire.encryption import FRAME_BYTES_MAX
from rackbank.hierarchy.wire.local import GetBreakdown
from rackbank.hierarchy.wire.requests import DomainTotals
from rackbank.policy.templates import CLASS_NAME_BYTES_MAX, INSTANCES_MAX
from tests.simulated import racks, settled
from tests.web.harness import SimulatedAgent

POLICY = """
classes.lab = {share = 1, half_life = "1h"}
classes."lab/{user}" = {max = 2, max_over = "1h"}
classes.guests.share = 1
classes."guests/{user}".share = 1
classes.web.share = 1
"""


@pytest.fixture(scope="module")
def source():
    cluster = settled(racks(1, 2), policy=POLICY, cpus=1, encrypted=False)
    for name, wanted, count in (("idle", 0.0001, 700), ("busy", 1, 300)):
        for n in range(count):
            cluster.hosts["r1n1"].machine.set_demand(cluster.now, f"lab/{name}{n}", wanted)
    cluster.demand("lab/hog", 1, "r1n2")
    cluster.run(4)
    return SimulatedAgent(cluster, "r1n1")


@pytest.fixture
def command(source, monkeypatch):
    def ask(_folder, request, **fields):
        return source.answer(request, **fields) | {"asked": {"dropped": {}}}

    monkeypatch.setattr(cluster_module, "ask", ask)
    return lambda *words: CliRunner().invoke(cli.rackbank, words, catch_exceptions=False).stdout


def test_shares_puts_the_busy_first_and_folds_the_rest_so_that_it_adds_up(command):
    lines = command("shares").splitlines()
    assert len(lines) < 62
    assert lines[0].split()[-3:] == ["PAST", "USE", "LEFT"]
    assert [line.split()[0] for line in lines[1:3]] == ["lab", "lab/hog"]
    assert lines[2].endswith("2.0 CPU-h")
    beneath = [line for line in lines if line.startswith("  ")]
    assert [line.split("  ")[1] for line in beneath[-2:]] == ["(251 more busy)", "(700 idle)"]
    usage = [float(re.findall(r"([\d.]+) +[\d.]+%", line)[1]) for line in [lines[1], *beneath]]
    assert min(usage) > 0
    assert sum(usage[1:]) == pytest.approx(usage[0], abs=0.02)
    assert lines[-2:] == ["1,001 instances of lab/{user}", "no instance now: guests/{user}"]


@pytest.mark.parametrize("words", [["shares"], ["top"], ["shares", "--by=node"]])
def test_the_flag_and_json_have_every_class(command, words):
    assert len(command(*words).splitlines()) < 62
    for flag in ("--all", "--json"):
        assert len(set(re.findall(r"lab/\w+", command(*words, flag)))) == 1001


def test_top_has_the_hog_first_and_says_what_it_leaves_out(command):
    text = command("top")
    assert text.splitlines()[2].startswith("lab/hog ")
    assert "(251 more busy)" in text
    assert "(701 idle)" in text


def test_status_counts_the_instances(command):
    assert "1,001 instances of lab/{user}" in command("status")
    assert {"name": "guests/{user}", "instances": 0} in json.loads(command("status", "--json"))[
        "templates"
    ]


def test_subtotals_that_are_too_large_for_one_reply_come_in_pieces(monkeypatch):
    cluster = settled(racks(3, 3))
    cluster.demand("a", 2)
    cluster.run(6)
    whole = cluster.ask("r1n1", GetBreakdown("node")).data
    sizes, get_page = [], shares._page_of

    def note_size(parts, after):
        sizes.append(len((page := get_page(parts, after))[0]))
        return page

    monkeypatch.setattr(shares, "PAGE_BYTES_MAX", 1)
    monkeypatch.setattr(shares, "_page_of", note_size)
    assert cluster.ask("r1n1", GetBreakdown("node")).data == whole
    assert (len(whole["rows"]), sizes) == (9, [1] * 12)


def test_the_roots_totals_fit_a_frame_with_the_most_instances_and_the_longest_names():
    cpus = {f"{n:0{CLASS_NAME_BYTES_MAX}}": 0.1 for n in range(INSTANCES_MAX)}
    rows = {
        "contention": dict.fromkeys(cpus, (0.1,) * 4),
        "past_use": dict.fromkeys(cpus, (0.1,) * 3),
    }
    totals = DomainTotals(1.0, cpus, cpus, cpus, allowances=cpus, **rows)
    assert len(frame := REPLIES.encode(totals)) < FRAME_BYTES_MAX
    assert REPLIES.decode(frame) == totals


def test_a_small_amount_never_reads_as_zero():
    assert [*map(format_cpus, (0, 0.000004, 0.0033, 0.05, 1234.5))] == [
        *("0.00", "0.000004", "0.0033", "0.050", "1,234.50")
    ]
    assert [*map(format_part, (0, 0.00003, 0.001, 0.5))] == ["0.0%", "0.0030%", "0.1%", "50.0%"]
