"""How `Jobs` reads the list of jobs: in pages, and to find what a retry must wait for."""

import pytest

from rackbank.clients import Failure, Jobs
from rackbank.clients.work import jobs

FIRST, AGAIN, LATER = "a" * 10, "b" * 10, "c" * 10


def row(job, state, retry_of=None):
    return {"id": job, "state": state, "retry_of": retry_of, "user": "ana", "submitted_at": job}


@pytest.fixture
def retry_after(monkeypatch, tmp_path):
    """Retries a job that had to run after `FIRST`, and returns what the retry waits for."""

    def retry(listed, **keywords):
        def answer(_, request, **fields):
            if request == "Submit":
                return fields["plan"]
            if request == "ListJobs":
                return {"jobs": listed}
            spec = {"tasks": 1, "selected": b"", "after": [FIRST], "command": ([b"true"], {}, b"/")}
            spec["requires"] = {"size": (1000, 1 << 30)}
            return {"job": row(LATER, "failed"), "spec": spec, "data": b"", "committed": 0}

        monkeypatch.setattr(jobs, "ask_about_jobs", answer)
        return Jobs(tmp_path).retry(LATER, **keywords)["after"]

    return retry


@pytest.mark.parametrize(
    ("listed", "message"),
    [
        ([row(FIRST, "failed")], f"which failed; `rackbank retry {FIRST}` first"),
        ([row(FIRST, "failed"), row(AGAIN, "cancelled", FIRST)], f"{AGAIN}, which was cancelled"),
        ([], "no member knows how that ended"),
    ],
)
def test_a_retry_never_runs_without_its_dependency_unless_told_to(retry_after, listed, message):
    with pytest.raises(Failure, match=message):
        retry_after(listed)
    assert retry_after(listed, force=True) == []
    assert retry_after(listed, after=AGAIN) == [AGAIN]


def test_a_retry_waits_for_the_retry_of_its_dependency(retry_after):
    assert retry_after([row(FIRST, "failed"), row(AGAIN, "running", FIRST)]) == [AGAIN]


def test_pages_are_joined_and_a_job_that_ends_meanwhile_is_listed_once(monkeypatch, tmp_path):
    pages = {
        None: {"jobs": [row(AGAIN, "running"), row(LATER, "running")], "cursor": "next"},
        "next": {"jobs": [row(FIRST, "failed"), row(LATER, "failed")]},
    }
    monkeypatch.setattr(jobs, "ask_about_jobs", lambda *_, cursor=None, **__: pages[cursor])
    found = [(each["id"], each["state"]) for each in Jobs(tmp_path).latest()]
    assert found == [(FIRST, "failed"), (AGAIN, "running"), (LATER, "failed")]
