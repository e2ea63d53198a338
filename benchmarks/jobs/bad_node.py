"""On a dev cluster: how many of 100 tasks fail when one node in five fails all that it is given."""

import time

from rackbank.agents.cluster_folder import EXAMPLE_POLICY
from rackbank.agents.dev.loads import scratch_cluster
from rackbank.agents.dev.plan import make_plan
from rackbank.clients import Jobs, Result

TASKS, NODE_MILLICORES = 100, 200
SCRIPTS = {
    "one node fails at once": "[ $RACKBANK_NODE != r1n3 ] && sleep 0.3",
    "one node fails slowly": "[ $RACKBANK_NODE != r1n3 ] || { sleep 1.5; exit 1; }; sleep 0.3",
    "every node fails": "exit 1",
    "every tenth task fails": "[ $((RACKBANK_TASK % 10)) != 0 ] && sleep 0.3",
}


def measure() -> None:
    plan = make_plan(1, 5, NODE_MILLICORES / 1000, signals=False, pressure=True, jobs=True)
    print("| case | slots on each node | retries | tasks failed | attempts | seconds |")
    print("|---|---|---|---|---|---|")
    with scratch_cluster(plan, EXAMPLE_POLICY) as (dev, _):
        jobs = Jobs(dev.folder)
        for case, script in SCRIPTS.items():
            for slots, retries in ((1, 0), (1, 1), (4, 0), (4, 1)):
                command, cpus = ["sh", "-c", script], NODE_MILLICORES / slots / 1000
                began = time.monotonic()
                job = jobs.submit("batch", command, tasks=TASKS, cpus=cpus, retries=retries)["id"]
                failed, seconds = jobs.wait(job)["failed"], time.monotonic() - began
                attempts = sum(isinstance(each, Result) for each in jobs.logs(job))
                print(f"| {case} | {slots} | {retries} | {failed} | {attempts} | {seconds:.1f} |")
