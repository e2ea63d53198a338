"""Filters and sorts every job that the root knows of, and returns one page."""

from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any

from rackbank.scheduling.jobs.messages import JobSearch, JobSummary

_SORT_KEYS: dict[str, Callable[[JobSummary], Any]] = {
    "name": lambda job: (job.name or job.id).casefold(),
    "state": attrgetter("progress.state"),
    "id": attrgetter("id"),
    "user": lambda job: (job.user or str(job.uid)).casefold(),
    "class": lambda job: job.service_class.casefold(),
    "done": lambda job: (job.progress.succeeded + job.progress.failed) / (job.tasks or 1),
    "failed": attrgetter("progress.failed"),
    "running": attrgetter("progress.running"),
    "age": lambda job: -job.submitted_at,
    "reason": lambda job: job.progress.reason or job.progress.failure,
}


def search_jobs(jobs: Iterable[JobSummary], search: JobSearch) -> tuple[list[JobSummary], int]:
    """One page, and how many jobs match. Ties put unfinished jobs first, and then the newest."""
    if not search.count:
        return [], 0
    if search.state:
        states = ("waiting", "running") if search.state == "unfinished" else (search.state,)
        jobs = (job for job in jobs if job.progress.state in states)
    if name := search.service_class:
        jobs = (job for job in jobs if f"{job.service_class}/".startswith(f"{name}/"))
    if text := search.text.casefold():
        jobs = (job for job in jobs if text in _text_of(job))
    found = sorted(jobs, key=attrgetter("submitted_at"), reverse=True)
    found.sort(key=attrgetter("progress.is_final"))
    if key := _SORT_KEYS.get(search.sort):
        found.sort(key=key, reverse=search.is_descending)
    return found[search.offset : search.offset + search.count], len(found)


def _text_of(job: JobSummary) -> str:
    return f"{job.id}\n{job.name}\n{job.user or job.uid}\n{job.service_class}".casefold()
