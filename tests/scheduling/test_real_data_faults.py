"""Staging on real agents, where servers stall, nodes die and users differ."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from rackbank.clients import Cluster, Jobs, Output
from tests.real import all_alive, as_json, eventually, rackbank
from tests.scheduling.test_real_data import CAT, DIGEST, digest, noise, run

pytestmark = pytest.mark.slow

NOBODY = 65534
AS_NOBODY = f"""
import base64, os, sys
import rackbank.clients.work.inputs
from rackbank.clients import Jobs
os.setgroups([]); os.setgid({NOBODY}); os.setuid({NOBODY})
print(Jobs().submit("batch", sys.argv[2:], inputs=sys.argv[1], directory="/")["id"])
"""


def printed(job):
    return b"".join(each.data for each in Jobs().logs(job) if isinstance(each, Output)).decode()


def in_caches(pattern):
    return list(Path(os.environ["RACKBANK_CLUSTER"]).glob(f"members/*/cache/files/{pattern}"))


def set_jobs(**keys):
    path = Path(os.environ["RACKBANK_CLUSTER"], "policy.toml")
    lines = "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())
    path.write_text(f"[classes.batch]\n[jobs]\n{lines}")
    Cluster().apply(path)


def test_a_stalled_server_costs_a_retry_or_one_task(up, web_server):
    up()
    set_jobs(archive_timeout=1)
    urls = [web_server.put(name, noise(600_000, name)) for name in ("sound", "once", "always")]
    web_server.faults = {"once": ["stall"], "always": ["stall"] * 99}
    done = run(*(f"--input={url}" for url in urls), *DIGEST, expect=1)
    assert sorted(done.stdout.split()) == sorted(
        digest(web_server.files[n]) for n in ("sound", "once")
    )
    assert "always: it didn't answer in time" in done.stderr
    eventually(lambda: not in_caches("*.part"))


def test_a_node_that_dies_in_a_transfer_leaves_no_partial_file_and_keeps_its_cache(up, web_server):
    up()
    kept = web_server.put("kept", b"kept")
    for node in ("r1n1", "r1n2", "r2n1", "r2n2"):
        run("--input", kept, "--only", node, "true")
    url, web_server.faults = web_server.put("x", content := noise(4_000_000)), {"x": ["stall"]}
    job = Jobs().submit("batch", DIGEST, inputs=url)["id"]
    (part,) = eventually(lambda: [path for path in in_caches("*.part") if path.stat().st_size])
    rackbank("dev", "kill", victim := part.parents[2].name)
    rackbank("wait", job)
    assert printed(job).strip() == digest(content)
    rackbank("dev", "start", victim)
    eventually(lambda: not part.exists() and all_alive())
    eventually(lambda: victim in as_json("locate", kept)["blocks"][0]["nodes"])
    assert eventually(lambda: run("--input", kept, "--only", victim, *CAT)).stdout == "kept"
    assert web_server.reads["kept"] == 1


def test_a_small_cache_evicts_and_refuses_only_what_can_never_fit(up, web_server):
    up("--racks=1", "--nodes=2", "--cache-size=1M")
    urls = [web_server.put(str(each), noise(400_000, each)) for each in range(12)]
    urls.append(web_server.put("huge", noise(2_000_000)))
    done = run(*(f"--input={url}" for url in urls), *DIGEST, expect=1)
    assert sorted(done.stdout.split()) == sorted(digest(noise(400_000, n)) for n in range(12))
    assert "start the agent with a larger --cache-size" in done.stderr
    eventually(lambda: len(in_caches("*.json")) <= 4)
    set_jobs(cache_lifetime=1)
    eventually(lambda: not in_caches("*"))


@pytest.mark.cgroups
def test_a_copy_is_served_only_to_those_who_may_read_its_source(public_folder, monkeypatch):
    def as_nobody(*command):
        program = [sys.executable, "-c", AS_NOBODY, path.parent, *command]
        job = subprocess.run(program, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()
        return Jobs().wait(job)["failure"], printed(job)

    monkeypatch.setenv("RACKBANK_CLUSTER", str(public_folder / "dev"))
    rackbank("dev", "up", "--racks=1", "--nodes=1")
    set_jobs(enabled=True)
    (public_folder / "in").mkdir()
    (path := public_folder / "in/x").write_text("secret")
    path.chmod(0o600)
    assert run("--input", path, *CAT).stdout == "secret"
    failure, output = as_nobody(*CAT)
    assert ("Permission denied" in failure, output) == (True, "")
    path.chmod(0o644)
    (copy,) = (each.with_suffix("") for each in in_caches("*.json"))
    script = f'{CAT[2]}; exec 2>&-; echo >>"$RACKBANK_INPUT"; cat {copy.parent}/*; id -u; {CAT[2]}'
    assert as_nobody("sh", "-c", script) == ("", f"secret{NOBODY}\nsecret")
