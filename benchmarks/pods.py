"""What a node of 250 pods costs a real agent, and Kubernetes' API server.

python -m benchmarks.pods [--seconds 60] [--busy 25]

The cgroups are laid out as by a kubelet, and the API server is a mock. As on a real node, the QoS
cgroups' weights are reset now and then, and pods' objects change.
"""

import argparse
import os
import signal
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.logins import SETTLE_S, STOPPED
from rackbank.agents.dev.cluster import interruptible
from rackbank.agents.dev.loads import SPIN
from tests.adoption.existing import SLEEP, parts, trial_in
from tests.adoption.test_real_pods import POLICY, SHARES, Kubelet
from tests.kubernetes.api_server import MockApiServer

PODS = 250
REQUESTS = {"web": 0.0, "batch": 0.003, "lab": 0.003}
"""The largest namespace is all BestEffort, and all the requests fit one CPU."""
SYNC_S = 30.0


def measure(folder: Path, seconds: float, busy: int) -> None:
    with trial_in(folder) as trial, MockApiServer(folder) as api:
        kubelet = Kubelet(machine := trial.machine(-1), api)
        pods: dict[str, list] = {name: [] for name in SHARES}
        for number in range(PODS):
            name = [*SHARES][number % len(SHARES)]
            command = [*STOPPED, *SPIN] if number < busy else SLEEP
            pods[name].append(kubelet.start(name, REQUESTS[name], command))
        for process in machine.processes[:busy]:
            os.waitpid(process.pid, os.WUNTRACED)
        trial.init(POLICY, "--mode=banking")
        trial.start("n1", machine, *kubelet.flags)
        for process in machine.processes[:busy]:
            process.send_signal(signal.SIGCONT)
        time.sleep(SETTLE_S)
        agent, rounds = psutil.Process(trial.agents["n1"].pid), max(1, round(seconds / SYNC_S))
        agent.cpu_percent()
        errors = []
        for _ in range(rounds):
            kubelet.sync()
            for pod in [*api.pods.values()][:10]:
                api.put(pod)
            got = parts(pods, seconds / rounds)
            errors += [abs(100 * got[name] - share) for name, share in SHARES.items()]
        cost, megabytes = agent.cpu_percent(), agent.memory_info().rss / 1e6
    watches = sum("watch" in query for _, query in api.requests)
    lists = sum("watch" not in query and "continue" not in query for _, query in api.requests)
    print(f"{PODS} pods, {busy} busy: {cost:.2f}% of a core, {megabytes:.1f} MB")
    print(f"worst error: {max(errors):.1f} points; watches: {watches}; lists: {lists}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--busy", type=int, default=25)
    arguments = parser.parse_args()
    with interruptible(), tempfile.TemporaryDirectory() as temporary:
        measure(Path(temporary), arguments.seconds, arguments.busy)
