"""Real job logs, replayed on 30 nodes of 8 CPUs. The logs aren't shipped: pass your own copies."""

from pathlib import Path

from benchmarks.common import in_parallel, print_header, print_row
from benchmarks.simulated.common import run
from benchmarks.simulated.scale import POLICY
from rackbank.sims.run import summarise
from rackbank.sims.scenario.traces import read_trace

COMPARED = "banking", "static", "stride", "reserves"
DURATION_S = 60
CPUS = 240
OVERLOAD = 1.5


def errors(text: str, algorithm: str) -> str:
    summary = summarise(run(text, algorithm))
    return f"{summary.mean_error:.2f}; {summary.long_run_error:.2f}"


def main(paths: list[Path]) -> None:
    print_header("mean; long-run error", "median job, in periods", *COMPARED)
    for path in paths:
        # The run covers the first half of the jobs, scaled to want half as much again as there is.
        jobs = [job for job in read_trace(path) if job.seconds and job.cpus]
        jobs = jobs[: len(jobs) // 2]
        span_s = jobs[-1].start_s
        work = sum(job.cpus * min(job.seconds, span_s - job.start_s) for job in jobs)
        speed = span_s / DURATION_S
        text = (
            f"duration = {DURATION_S}\n{POLICY}"
            '[[nodes]]\nnames = "n[1-30]"\nfan_out = [10]\ncpus = 8\n'
            f"[[traces]]\nfile = '{path}'\nspeed = {speed}\n"
            f"scale = {OVERLOAD * CPUS * span_s / work}\n"
        )
        median_s = sorted(job.seconds for job in jobs)[len(jobs) // 2]
        cells = in_parallel(errors, [(text, algorithm) for algorithm in COMPARED])
        print_row(path.name, f"{median_s / speed / 0.5:.2g}", *cells)
