"""Reads job logs in the Standard Workload Format and in SWIM's, told apart by their content.

SWF has 18 columns, of which these matter: 2 submit time, 3 wait, 4 run time, 5 processors (or 8,
those requested), 11 status, 12 user, 13 group, 15 queue; -1 is unknown. SWIM has a job's name, its
submit time, the gap before it, and its input, shuffle and output bytes. It gives no CPUs, run time
or user, so a job is taken to be one task for each block of input, all running at once.
"""

import functools
import math
import re
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from rackbank.common.errors import BadInput, quoted
from rackbank.common.text import read_text
from rackbank.policy.classes import Policy
from rackbank.policy.owners import Account, Owner

TRACE_BYTES_MAX = 256 * 1024 * 1024
JOBS_MAX = 2_000_000

SWF_COLUMNS = 18
_PARTIAL_STATUSES = "2", "3", "4"
"""A job that was preempted has such a line for each run, and may have a line that sums them up."""
SWIM_COLUMNS = 6
SWIM_BLOCK_BYTES = 128 * 1024 * 1024
SWIM_BYTES_PER_CPU_S = 16 * 1024 * 1024
SWIM_SECONDS_MIN = 1.0

_SEPARATOR = re.compile(r" *[;,|\t]| ")
_TOTALS = re.compile(r'"?(?:grand )?(?:total|sum)s?\b', re.IGNORECASE)
_NUMBER_MAX = 1e18
_NUMBER = re.compile(r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")


@dataclass(frozen=True, slots=True)
class TraceJob:
    """One job in a trace. A job that never ran has no seconds or no CPUs; -1 means unknown."""

    start_s: float
    seconds: float
    cpus: float
    user: float = -1
    group: float = -1
    queue: float = -1


def read_trace(path: Path) -> list[TraceJob]:
    """Reads every job, in order of start time, which is counted from the first job that ran."""
    jobs: list[TraceJob] = []
    read = None
    run_ends: dict[str, float] = {}  # By the number of a preempted job.
    previous = ""
    for number, line in enumerate(read_text(path, TRACE_BYTES_MAX).split("\n"), 1):
        line = line.strip()
        if not line.strip(",\t ") or line.startswith((";", "#", "```")) or _TOTALS.match(line):
            continue
        cells = _cells(line)
        if read is None and not any(map(_NUMBER.fullmatch, cells[1:3])) and number < 20:
            continue  # A title, or the columns' names.
        try:
            all_numbers = all(map(_NUMBER.fullmatch, cells[: SWIM_COLUMNS + 1]))
            is_swf = len(cells) >= SWF_COLUMNS or all_numbers
            read = read or (_swf_job if is_swf and len(cells) > SWIM_COLUMNS else _swim_job)
            if read is _swf_job and cells[10:11] and cells[10] in _PARTIAL_STATUSES:
                if cells[0] in run_ends:  # A later run waits from the end of the one before.
                    cells[1] = repr(run_ends[cells[0]])
                elif cells[0] == previous:
                    jobs.pop()  # The line that sums the runs up.
                jobs.append(run := read(cells))
                run_ends[cells[0]] = run.start_s + run.seconds
            else:
                jobs.append(read(cells))
            previous = cells[0]
            if len(jobs) > JOBS_MAX:
                raise ValueError(f"more jobs than the limit of {JOBS_MAX:,}; cut the trace short")
        except ValueError as error:
            raise BadInput(f"{path}: line {number}: {error}") from None
    first_s = min((job.start_s for job in jobs if job.seconds and job.cpus), default=None)
    if first_s is None:
        raise BadInput(f"{path}: holds no job that ran; give a trace in SWF or SWIM format")
    jobs.sort(key=lambda job: job.start_s)
    return [replace(job, start_s=job.start_s - first_s) for job in jobs]


def classes_of(jobs: list[TraceJob], by: str, classes: list[str], policy: Policy) -> list[str]:
    """Each job's leaf. Under a template, user 17 of group 3 plays as `u17` of `g3`."""
    # An exception is a copy of its template, and is for one owner only.
    leaves = (policy.outline.classes[name] for name in policy.outline.leaves)
    classes = classes or [each.name for each in leaves if each.template in (None, each.name)]

    @functools.cache
    def leaf(name: str, user: float, group: float) -> str:
        groups = (Account(0, f"g{group:.0f}"),) if group >= 0 else ()
        return policy.leaf_for(
            name, Owner(Account(0, f"u{user:.0f}"), groups) if user >= 0 else None
        )

    assigned = zip(_assign_classes(jobs, by, classes), jobs, strict=True)
    return [leaf(name, job.user, job.group) for name, job in assigned]


def _assign_classes(jobs: list[TraceJob], by: str, classes: list[str]) -> list[str]:
    """Each job's class. The users, groups or queues (`by`) go round-robin, the heaviest first.

    If all the jobs have the same user, group or queue, the jobs themselves go round-robin.
    """
    keys: list[float] = [] if by == "job" else [getattr(job, by) for job in jobs]
    if len(set(keys)) < 2:
        return [classes[index % len(classes)] for index in range(len(jobs))]
    work: Counter[float] = Counter()
    for key, job in zip(keys, jobs, strict=True):
        work[key] += round(job.seconds * job.cpus)
    class_of = {key: classes[i % len(classes)] for i, (key, _) in enumerate(work.most_common())}
    return [class_of[key] for key in keys]


def _cells(line: str) -> list[str]:
    """Splits a line. The separator is whatever ends the first cell, a job's number or name."""
    found = _SEPARATOR.search(line)
    separator = found[0].strip(" ") if found else ""
    if line.count("\t") >= SWIM_COLUMNS - 1 and not _NUMBER.fullmatch(line.split()[0]):
        separator = "\t"  # A name may hold blanks.
    return [cell.strip(' "') for cell in line.split(separator or None)]


def _numbers(cells: list[str], *columns: int) -> list[float]:
    for column in columns:
        cell = cells[column - 1]
        if not _NUMBER.fullmatch(cell) or abs(float(cell)) > _NUMBER_MAX:
            raise ValueError(f"column {column} holds {quoted(cell)}; write a plain number there")
    return [float(cells[column - 1]) for column in columns]


def _swf_job(cells: list[str]) -> TraceJob:
    if len(cells) < SWF_COLUMNS:
        raise ValueError(f"{len(cells)} columns, and SWF has {SWF_COLUMNS}; complete or remove it")
    submit, wait, run, given, requested, *keys = _numbers(cells, 2, 3, 4, 5, 8, 12, 13, 15)
    cpus = max(0.0, given if given > 0 else requested)
    seconds = max(0.0, run) * (submit >= 0)
    return TraceJob(submit + max(0.0, wait), seconds, cpus, *keys)


def _swim_job(cells: list[str]) -> TraceJob:
    if len(cells) < SWIM_COLUMNS:
        raise ValueError(
            f"{len(cells)} columns, and SWIM has {SWIM_COLUMNS} or more and SWF {SWF_COLUMNS}; "
            "complete or remove it"
        )
    submit, *sizes = _numbers(cells, 2, 4, 5, 6)
    if min(submit, *sizes) < 0:
        raise ValueError("a time or size is negative; correct or remove it")
    tasks = max(1, math.ceil(sizes[0] / SWIM_BLOCK_BYTES))
    return TraceJob(submit, max(SWIM_SECONDS_MIN, sum(sizes) / SWIM_BYTES_PER_CPU_S / tasks), tasks)
