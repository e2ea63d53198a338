"""Trivial tasks a second, on two slots: rackbank, its floor and its peers, by turns.

They run in a network namespace that has only a loopback interface. HYPERQUEUE_PYTHON may name a
Python that has PyPI's hyperqueue, if this one doesn't.
"""

import contextlib
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.jobs import peers
from benchmarks.jobs.real import RACKBANK, two_slots

ROUNDS = 3
TASKS = 4000
SLURM_TASKS = 30


def compare() -> None:
    # Slurm resolves no name unless the interface has a second address.
    inside = (
        'hostname localhost && ip link set lo up && ip addr add 127.0.0.2/8 dev lo && exec "$@"'
    )
    command = [sys.executable, "-m", __name__]
    subprocess.run(["unshare", "--net", "--uts", "sh", "-c", inside, "-", *command], check=True)


@contextlib.contextmanager
def rackbank(_: Path) -> Iterator[peers.Timer]:
    """The whole command is timed, with its start-up."""
    with two_slots() as folder:
        run = RACKBANK, "run", f"--cluster={folder}", "--class=batch"
        yield lambda tasks: peers.timed(*run, f"--tasks={tasks}", peers.PROGRAM)


def main() -> None:
    rates: dict[str, list[float]] = {}
    for _ in range(ROUNDS):
        # Each is started afresh, so that no other's daemons take its CPU.
        for system in (peers.xargs, rackbank, peers.hyperqueue, peers.dask, peers.slurm):
            tasks = SLURM_TASKS if system is peers.slurm else TASKS
            with tempfile.TemporaryDirectory() as scratch, system(Path(scratch)) as seconds_for:
                rates.setdefault(system.__name__, []).append(tasks / seconds_for(tasks))
        print(*(f"{name} {each[-1]:.0f}" for name, each in rates.items()), file=sys.stderr)
    floor = statistics.median(rates["xargs"])
    for name, each in rates.items():
        median = statistics.median(each)
        print(
            f"{name:<11} {median:7.1f} a second ({min(each):.1f} to {max(each):.1f}), "
            f"{median / floor:.1%} of the floor"
        )


if __name__ == "__main__":
    main()
