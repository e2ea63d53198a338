"""Prints what `rackbank jobs` shows: jobs and leases, one job, or a job's failed tasks."""

import shlex
import time

import click

from rackbank.clients.cli.output import counted, note, print_table, printable
from rackbank.common.aliases import Json
from rackbank.scheduling.resources import format_bytes
from rackbank.topology.hostlist import compress_hostlist


def print_jobs(data: Json, limit: int, *, is_filtered: bool) -> None:
    jobs, leases = data["jobs"], data["leases"]
    if jobs:
        _print_job_table(jobs)
    if leases:
        click.echo(nl=bool(jobs))
        header = ["NAME", "USER", "CLASS", "LEASES", "WAITING", "CPUS", "MEMORY", "AGE", "NODES"]
        print_table([*header, "WHY"], [_lease_row(each) for each in leases], "<<<>>>>><<")
    if limit in (len(jobs), len(leases)):
        note(f"These are only {limit:,}; see more with --limit.")
    elif is_filtered and not (jobs or leases):
        note("There are no such jobs.")
    elif not (jobs or leases):
        note("There are no jobs. Start one with `rackbank run` or `rackbank submit`.")


def print_job(job: Json) -> None:
    _print_job_table([job])
    click.echo()
    if "command" in job:
        click.echo(f"Command: {printable(shlex.join(job['command']))}")
        click.echo(f"Directory: {printable(job['directory'])}")
    if job.get("retry_of"):
        click.echo(f"It is a retry of job {job['retry_of']}.")
    master = f", with its master on {job['master']}" if job["master"] else ""
    click.echo(f"Stored on {printable(', '.join(job['holders']) + master)}.")
    if job["peak_bytes"]:
        used = f"{job['cpu_s']:,.1f} CPU-seconds, and up to {format_bytes(job['peak_bytes'])}"
        click.echo(f"Tasks that have ended used {used}.")


def print_failures(job: Json, failures: list[Json]) -> None:
    columns = 4 if any(each["line"] for each in failures) else 3
    rows = [[str(e["task"]), e["node"], e["text"], e["line"]][:columns] for e in failures]
    if rows:
        print_table(["TASK", "NODE", "WHY", "LINE"][:columns], rows, "><<<"[:columns])
    else:
        note(f"No task of job {job['id']} has failed.")
    left = job["tasks"] - job["succeeded"] - job["failed"]
    if left and job["state"] in ("failed", "cancelled"):
        why = "" if rows else job["failure"] or "it was cancelled"
        note(f"{counted(left, 'task')} didn't finish{why and ': '}{printable(why)}.")


def _print_job_table(jobs: list[Json]) -> None:
    header = ["ID", "NAME", "USER", "CLASS", "STATE", "DONE", "FAILED", "RUNNING", "AGE", "WHY"]
    print_table(header, [_job_row(each) for each in jobs], "<<<<<>>>><")


def _job_row(job: Json) -> list[str]:
    return [
        *(job[key] for key in ("id", "name", "user", "class", "state")),
        f"{job['succeeded'] + job['failed']}/{job['tasks']}",
        str(job["failed"]),
        str(job["running"]),
        _format_age(job["submitted_at"]),
        job["reason"] or job["failure"],
    ]


def _lease_row(row: Json) -> list[str]:
    return [
        *(str(row[key]) for key in ("name", "user", "class", "leases", "waiting")),
        f"{row['cpus']:g}",
        format_bytes(row["memory"]),
        _format_age(row["submitted_at"]),
        compress_hostlist(row["nodes"]),
        row["reason"],
    ]


def _format_age(since: float) -> str:
    seconds = time.time() - since
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f}{unit}"
    return f"{max(0, seconds):.0f}s"
