import json
import os

import pytest

from tests.real import as_json, in_process, rackbank

ONE_NODE = """
duration = 20
[classes.a]
preempt_after = 1
[classes.b]
[[nodes]]
names = "n1"
cpus = 2
"""


def test_jobs_become_load_and_finish_although_the_root_dies():
    runs = [rackbank("sim", "jobs", "--json", env=os.environ | {"PYTHONHASHSEED": s}) for s in "12"]
    assert runs[0].stdout == runs[1].stdout
    played = json.loads(runs[0].stdout)
    assert [job["state"] for job in played["jobs"]] == ["succeeded"] * 3
    usage = next(each["usage"] for each in played["samples"] if each["t"] == 18)
    assert usage == pytest.approx({"web": 0, "batch": 36, "research": 12}, abs=2)


def test_a_hot_file_spreads_at_once_to_nodes_that_idle_for_want_of_it():
    scan, hot = as_json("sim", "locality", run=in_process)["jobs"]
    assert (scan["state"], hot["state"]) == ("succeeded", "succeeded")
    assert scan["finished"] - scan["started"] < 20, "the slow node's tasks take 40 s"


def test_preemption_and_refusals_are_played(tmp_path):
    jobs = [("b", 0, "tasks = 2"), ("a", 5, ""), ("a", 5, "cpus = 3")]
    tables = (f'[[submit]]\nclass = "{c}"\nat = {at}\nseconds = 99\n{key}\n' for c, at, key in jobs)
    (path := tmp_path / "s.toml").write_text(ONE_NODE + "".join(tables))
    _, eager, large = as_json("sim", path, run=in_process)["jobs"]
    assert 6 < eager["started"] < 8
    assert (large["state"], large["reason"][:21]) == ("refused", "no node can ever hold")
    assert "only banking" in in_process("sim", path, "--algorithm=static", expect=2).stderr
