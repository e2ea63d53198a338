"""Other systems that run arrays of commands, each with two slots.

Each yields a function that runs a number of tasks and returns the seconds that they took.
"""

import contextlib
import os
import secrets
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

PROGRAM = "/bin/true"
Timer = Callable[[int], float]

# Its `wait_for_jobs` polls once a second, so a last task, of the lowest priority, marks the end.
# That may start a moment before the one in the other slot has ended.
HYPERQUEUE = f"""
import os, pathlib, sys, time
from hyperqueue import Job, LocalCluster
from hyperqueue.cluster import WorkerConfig

mark = pathlib.Path("mark")
mark.unlink(missing_ok=True)
with LocalCluster(worker_config=WorkerConfig(cores=2)) as cluster:
    client, job = cluster.client(), Job()
    for _ in range(int(sys.argv[1])):
        job.program(["{PROGRAM}"], stdout=None, stderr=None, priority=1)
    job.program(["touch", str(mark)], stdout=None, stderr=None)
    time.sleep(1)
    began = time.time()
    assert client.wait_for_jobs([client.submit(job)])
    print(mark.stat().st_mtime - began, time.time() - began, flush=True)
    os._exit(0)
"""


def timed(*command: str, **options: object) -> float:
    began = time.monotonic()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **options)
    return time.monotonic() - began


@contextlib.contextmanager
def xargs(_: Path) -> Iterator[Timer]:
    yield lambda tasks: timed("xargs", "-P2", "-n1", PROGRAM, input=b"x\n" * tasks)


@contextlib.contextmanager
def hyperqueue(scratch: Path) -> Iterator[Timer]:
    def run(tasks: int) -> float:
        command = [
            os.environ.get("HYPERQUEUE_PYTHON", sys.executable),
            "-c",
            HYPERQUEUE,
            str(tasks),
        ]
        done = subprocess.run(command, cwd=scratch, capture_output=True, check=True, timeout=120)
        marked_s, waited_s = map(float, done.stdout.split()[-2:])
        assert waited_s - marked_s < 1.5, "the mark wasn't made last"
        return marked_s

    yield run


@contextlib.contextmanager
def dask(_: Path) -> Iterator[Timer]:
    from distributed import Client, LocalCluster

    def run(tasks: int) -> float:
        began = time.monotonic()
        codes = client.gather(client.map(subprocess.call, [[PROGRAM]] * tasks, pure=False))
        assert not any(codes)
        return time.monotonic() - began

    shape = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with LocalCluster(host="127.0.0.1", **shape) as cluster, Client(cluster) as client:
        yield run


@contextlib.contextmanager
def slurm(scratch: Path) -> Iterator[Timer]:
    """Tuned to schedule at once. It is the fastest of a job array and five runs of `srun`."""
    (key := scratch / "munge.key").write_bytes(secrets.token_bytes(128))
    key.chmod(0o600)
    (scratch / "slurm.conf").write_text(f"""
ClusterName=bench
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket={scratch}/munge.sock
StateSaveLocation={scratch}
SlurmdSpoolDir={scratch}
SlurmctldPidFile={scratch}/slurmctld.pid
SlurmdPidFile={scratch}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=ALL Default=YES
""")
    options = {"env": os.environ | {"SLURM_CONF": str(scratch / "slurm.conf")}, "cwd": scratch}
    files = [f"--{name}-file={scratch}/munge.{name}" for name in ("key", "pid", "log", "seed")]
    munged = ["munged", "--foreground", "--force", f"--socket={scratch}/munge.sock", *files]

    def run(tasks: int) -> float:
        script = f"#!/bin/sh\nexec {PROGRAM}\n".encode()
        sruns = ["xargs", "-P2", "-n1", "srun", "--quiet", PROGRAM]
        by_srun_s, began = (
            min(timed(*sruns, input=b"x\n" * tasks, **options) for _ in range(5)),
            time.monotonic(),
        )
        timed("sbatch", f"--array=1-{tasks}", "--output=/dev/null", input=script, **options)
        # `sbatch --wait` would look only every few seconds.
        while (by_array_s := time.monotonic() - began) < by_srun_s and subprocess.check_output(
            ["squeue", "--noheader"], **options
        ):
            time.sleep(0.05)
        timed("scancel", "--partition=all", **options)
        return min(by_srun_s, by_array_s)

    with contextlib.ExitStack() as daemons:
        for command in (munged, ["slurmctld", "-D"], ["slurmd", "-D"]):
            daemon = daemons.enter_context(
                subprocess.Popen(command, stderr=subprocess.DEVNULL, **options)
            )
            daemons.callback(daemon.kill)
            time.sleep(1.5)
        timed("srun", PROGRAM, timeout=60, **options)
        yield run
