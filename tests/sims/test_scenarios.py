import gzip
import itertools
import random

import pytest
from pytest import approx  # noqa: PT013

from rackbank.clients import BadInput
from rackbank.policy.file import parse_policy, shares_as_toml
from rackbank.sims.scenario.reader import load_scenario, parse_scenario
from rackbank.sims.scenario.timeline import demand_changes
from rackbank.sims.scenario.traces import TraceJob, read_trace

HEAD = "duration = 10\n"
BASE = '[classes.a]\n[classes.b]\n[[nodes]]\nnames = "n[1-4]"\nlocation = "/r1"\ncpus = 8\n'
DEMAND = '[[demand]]\nclass = "a"\ncpus = 1\n'
BURSTS = '[[bursts]]\nclass = "a"\ncpus = 1\nbusy = 3\nidle = 1\n'
SWF = """\
; Comment
1 100 10 50 4 -1 -1 4 60 -1 1 7 1 -1 2 1 -1 -1
2 105 -1 -1 4 -1 -1 4 60 -1 5 7 1 -1 2 1 -1 -1
4 120 0 20.5 -1 3.5 -1 12 60 -1 1 9 1 -1 2 1 -1 -1 {1,2,3,4,5,6,7} extra
"""
SWF_JOBS = [
    TraceJob(-5, 0, 4, 7, 1, 2),
    TraceJob(0, 50, 4, 7, 1, 2),
    TraceJob(10, 20.5, 12, 9, 1, 2),
]
SWIM = f"job0\t3\t3\t1000\t0\t10\tpath0\t\t\njob1\t9\t6\t{2**29}\t{2**29}\t0\n"
SWIM_JOBS = [TraceJob(0, 1, 1), TraceJob(6, 16, 4)]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (BASE, "duration: missing"),
        ("duraton = 1\n" + BASE, 'duraton: unknown key; did you mean "duration"?'),
        ("duration = 0.1\n" + BASE, "duration: shorter than one period"),
        ("duration = 1e9\n" + BASE, "duration: periods × classes pass the limit"),
        (HEAD + "manager_period = 0.7\n" + BASE, "manager_period: managers report in whole"),
        (HEAD + "[classes.a]\n", "nodes: missing"),
        (HEAD + '[classes.a]\n[nodes]\nnames = "n"', "write [[nodes]]"),
        (HEAD + BASE.replace("cpus = 8", ""), "nodes[1]: cpus is missing"),
        (HEAD + BASE.replace("1-4", "1-999999999999"), "nodes[1].names: more nodes than the limit"),
        (HEAD + BASE.replace("1-4", "1-30000"), "divide them with fan_out"),
        (HEAD + BASE.replace("1-4", "1-4,2"), '"n2" is listed twice'),
        (HEAD + BASE.replace("1-4]", "1-4"), "nodes[1].names: hostlist"),
        (HEAD + BASE.replace("/r1", "/../x"), "nodes[1].location: location"),
        (HEAD + BASE.replace("[classes.a]", "[classes.a]\nshar = 1"), "classes.a.shar: unknown"),
        (HEAD + 'policy = "p.toml"\n' + BASE, "policy: there are [classes] tables too"),
        (
            HEAD + BASE + DEMAND + DEMAND.replace('"a"', '"aa"'),
            "demand[2].class: the policy has no",
        ),
        (HEAD + BASE + DEMAND + 'nodes = "n5"', 'demand[1].nodes: no [[nodes]] table has "n5"'),
        (HEAD + BASE + DEMAND + 'nodes = "n[1-99999999]"', "more than 5,000,000 nodes in all"),
        (HEAD + BASE + DEMAND + "klass = 1", 'demand[1].klass: unknown key; did you mean "class"?'),
        (HEAD + BASE + DEMAND + "at = -1", "demand[1].at: -1 won't do"),
        (
            HEAD + BASE + BURSTS.replace("idle = 1", "idle = 0.01"),
            "bursts[1]: shorter than a quarter",
        ),
        ("duration = 9000\n" + BASE.replace("1-4", "1-9999"), "duration: nodes × periods pass"),
        (HEAD + BASE + "[[faults]]\nat = 1\nheal = false", "write true"),
        (HEAD + BASE + "[network]\nloss = 10", "network.loss: 10 won't do"),
        (HEAD + BASE + '[network]\nrate = "fast"', "network.rate"),
        (HEAD + BASE + "[[faults]]\nat = 1", "faults[1]: give just one of"),
        (HEAD + BASE + '[[faults]]\nat = 1\npause = "n1"', "pause and seconds go together"),
        (HEAD + BASE + '[[faults]]\nat = 1\nkill = "manager:/r2"', 'did you mean "/r1"?'),
        (HEAD + BASE + '[[faults]]\nat = 1\nrestart = "x"', "faults[1].restart: no [[nodes]]"),
        (HEAD + BASE + "[[faults]\n", "line 8"),
    ],
    ids=lambda value: value[-25:],
)
def test_a_bad_scenario_gets_one_line_that_names_the_key(text, said):
    with pytest.raises(BadInput) as caught:
        parse_scenario(text, "s.toml")
    assert str(caught.value).startswith("s.toml: ")
    assert said in str(caught.value)
    assert "\n" not in str(caught.value)


def test_a_misspelt_built_in_name_gets_the_nearest():
    with pytest.raises(BadInput, match='did you mean "paper-2"'):
        load_scenario("paper2")


def test_fan_out_divides_nodes_into_racks_and_rows():
    scenario = parse_scenario(HEAD + BASE.replace("1-4", "1-5") + "fan_out = [2, 2]", "s")
    assert [site.location for site in scenario.hosts.values()] == [
        *["/r1/g1/r1"] * 2,
        *["/r1/g1/r2"] * 2,
        "/r1/g2/r3",
    ]


def test_a_policy_file_is_found_beside_the_scenario_and_reaches_members_whole(tmp_path):
    text = (
        '[classes."é"]\nshare = 1e300\nmin = "0.001%"\nmax = 7\n[classes."é/x"]\nnode_min = "25%"'
    )
    (tmp_path / "p.toml").write_text(text)
    (tmp_path / "s.toml").write_text(HEAD + 'policy = "p.toml"\n' + BASE[BASE.index("[[") :])
    policy = load_scenario(str(tmp_path / "s.toml")).policy
    assert policy == parse_policy(text, "p") == parse_policy(shares_as_toml(policy), "p")


@pytest.mark.parametrize(
    ("saved", "jobs"),
    [
        (SWF.encode(), SWF_JOBS),
        (gzip.compress(SWF.encode()), SWF_JOBS),
        (SWF.replace("\n", "\r\n\r\n").encode("utf-16"), SWF_JOBS),
        (SWF.replace(" ", "\t").encode(), SWF_JOBS),
        (SWF.replace(" ", ",").encode(), SWF_JOBS),
        (SWIM.encode(), SWIM_JOBS),
        (SWIM.replace("job0", "my first, job").encode(), SWIM_JOBS),
        ((SWIM + "Total\t12\t9\t1\t1\t1").encode(), SWIM_JOBS),
        (("name\tsubmit\tgap\n" + SWIM).encode("utf-8-sig"), SWIM_JOBS),
        (SWIM.replace("\t", ";").encode(), SWIM_JOBS),
        (SWIM.replace("\t", "  ").encode(), SWIM_JOBS),
    ],
    ids=itertools.count(),
)
def test_traces_read_the_same_however_they_were_saved(tmp_path, saved, jobs):
    (tmp_path / "trace").write_bytes(saved)
    assert read_trace(tmp_path / "trace") == jobs


@pytest.mark.parametrize("has_summary", [False, True])
def test_a_preempted_job_counts_once_at_the_times_that_it_ran(tmp_path, has_summary):
    rows = [(100, 10, 50, 1)] * has_summary + [(100, 10, 20, 2), (-1, 5, 30, 3)]
    line = "1 {} {} {} 4 -1 -1 4 60 -1 {} 7 1 -1 2 1 -1 -1\n"
    (tmp_path / "trace").write_text("".join(line.format(*row) for row in rows))
    assert [(job.start_s, job.seconds) for job in read_trace(tmp_path / "trace")] == [
        (0, 20),
        (25, 30),
    ]


@pytest.mark.parametrize(
    ("saved", "said"),
    [
        (b"", "holds no job"),
        ((SWF + "5 130 0 1").encode(), "line 5: 4 columns, and SWF has 18"),
        (SWF.replace("20.5", "soon").encode(), 'line 4: column 4 holds "soon"'),
        (SWF.replace("20.5", "1e999").encode(), "line 4: column 4"),
        (SWIM.replace("1000", "-5").encode(), "line 1: a time or size is negative"),
        (SWIM.replace("1000", "1 000").encode(), 'line 1: column 4 holds "1 000"'),
        (gzip.compress(SWF.encode())[:40], "cut short"),
    ],
    ids=itertools.count(),
)
def test_a_bad_trace_names_the_line(tmp_path, saved, said):
    (tmp_path / "trace").write_bytes(saved)
    with pytest.raises(BadInput, match=said):
        read_trace(tmp_path / "trace")


def totals(load, until, folder=None):
    """Each class's demand over the cluster, after the changes at each moment."""
    scenario = parse_scenario(HEAD + BASE + load, "s", *filter(None, [folder]))
    level, history = {"a": 0, "b": 0}, {}
    for change in itertools.takewhile(
        lambda c: c.at < until, demand_changes(scenario, random.Random)
    ):
        level[change.service_class] += change.cpus * len(change.nodes)
        history[change.at] = (level["a"], level["b"])
    return history


def test_demand_replaces_the_classs_earlier_demand_on_its_nodes():
    later = '[[demand]]\nat = 2\nclass = "a"\nnodes = "n[1-2]"\ncpus = 100\n'
    assert totals(later + DEMAND, 10) == {0: (4, 0), 2: (18, 0)}


def test_shifts_keep_a_class_on_a_part_of_its_nodes():
    load = '[[shifts]]\nclass = "b"\ncpus = 3\nevery = 4\npart = 0.5\n'
    assert totals(load, 10) == {0: (0, 6), 4: (0, 6), 8: (0, 6)}


def test_bursts_are_busy_for_their_part_of_the_time():
    history = totals(BURSTS.replace("= 3", "= 0.375").replace("idle = 1", "idle = 0.125"), 2000)
    seconds = sum((later - at) * history[at][0] for at, later in itertools.pairwise(history))
    assert seconds / 2000 == approx(3, abs=0.1)


def test_a_traces_jobs_run_from_start_to_end_and_its_users_are_assigned_to_classes(tmp_path):
    (tmp_path / "t.swf").write_text(SWF)
    history = totals('[[traces]]\nfile = "t.swf"\nat = 1\nspeed = 2\n', 99, tmp_path)
    assert history == {1: (0, 4), 6: (12, 4), 16.25: (0, 4), 26: (0, 0)}
