"""What an idle agent costs, and how soon `status` answers.

    python -m benchmarks.idle

Four agents form a tree, with a sleeping process in each of three classes on each.
"""

import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil

from rackbank.agents.cgroups.signal_enforcer import cpu_time_s
from rackbank.agents.cluster_folder import EXAMPLE_POLICY
from rackbank.agents.dev.loads import scratch_cluster
from rackbank.agents.dev.plan import make_plan
from rackbank.clients import Cluster

IDLE_S = 30
RUNS = 20


def median_s(command: list[str]) -> float:
    taken = []
    for _ in range(RUNS):
        began = time.monotonic()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        taken.append(time.monotonic() - began)
    return statistics.median(taken)


def main() -> None:
    plan = make_plan(2, 2, None, signals=False, pressure=True)
    with scratch_cluster(plan, EXAMPLE_POLICY) as (dev, loads):
        for member in plan.members:
            for name in ("web", "batch", "research"):
                loads.start(name, member.name, ["sleep", "600"])
        loads.wait_until_running()
        rackbank = str(Path(sys.executable).with_name("rackbank"))
        status_s = median_s([rackbank, "status", f"--cluster={dev.folder}"])
        python_s = median_s([sys.executable, "-c", "pass"])
        status = Cluster(dev.folder).status()
        agents = {member["name"]: psutil.Process(member["pid"]) for member in status["members"]}
        before = {name: cpu_time_s(agent) for name, agent in agents.items()}
        time.sleep(IDLE_S)
        for name, agent in agents.items():
            seats = [each["domain"] for each in status["managers"] if each["member"] == name]
            print(
                f"{name}: {agent.memory_info().rss / 1e6:.1f} MB resident, "
                f"{(cpu_time_s(agent) - before[name]) / IDLE_S:.2%} of a core, "
                f"manages {' '.join(seats) or 'nothing'}"
            )
    print(f"rackbank status: {status_s:.3f} s; starting Python alone: {python_s:.3f} s")


if __name__ == "__main__":
    main()
