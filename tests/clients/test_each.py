"""The lines of `--each`, from files as people save them."""

import gzip
import io
import sys

import pytest

from rackbank.clients import BadInput
from rackbank.clients.work.arguments import check_time_limit
from rackbank.clients.work.sweeps import add_lines, read_lines, restore_environment
from rackbank.scheduling.jobs.sweeps import erased, line_of
from rackbank.scheduling.leases.task_queue import TaskCommand

LINES = ["--lr 0.1", " café\xa0 au lait ", "# $(x) {} *", "--lr 0.1"]
TEXT = "\n".join([LINES[0], "", *LINES[1:3], " \t", LINES[3]])
WINDOWS = TEXT.replace("\n", "\r\n") + "\r\n"


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.replace("\n", "\r").encode(),
        gzip.compress(TEXT.encode(), mtime=0),
        *map(WINDOWS.encode, ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]),
    ],
)
def test_a_file_gives_the_same_lines_however_it_was_saved(tmp_path, data):
    (path := tmp_path / "lines").write_bytes(data)
    assert read_lines(path) == [line.encode() for line in LINES]


def test_file_names_that_are_not_utf8_keep_their_bytes(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"caf\xe9\n\xff\n")))
    assert read_lines("-") == [b"caf\xe9", b"\xff"]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"\n \r\n", "has no lines"),
        (b"./first\0./second\0", "null character"),
        (b"a\n" + b"b" * 20_000, "line 2: longer than 16K"),
        (b"a\n" * 1_000_001, "the number of lines"),
    ],
    ids=["empty", "nulls", "long", "many"],
)
def test_a_file_that_gives_no_arguments_is_refused(tmp_path, data, words):
    (path := tmp_path / "lines").write_bytes(data)
    with pytest.raises(BadInput, match=words):
        read_lines(path)


def test_a_hundred_thousand_lines_fit_and_go_last_if_no_argument_has_a_place_for_them():
    spec = {"tasks": 1, "command": TaskCommand((b"gzip",), {}, b"/")}
    add_lines(spec, (f"/data/{'project/' * 12}{n}.fastq\n" for n in range(100_000)))
    assert (spec["tasks"], spec["command"].argv) == (100_000, (b"gzip", b"{}"))
    assert line_of(spec["lines"], 99_999).endswith(b"/99999.fastq")


def test_a_retry_takes_erased_values_from_its_caller_if_they_are_the_same(monkeypatch):
    job, kept = "0123456789", {b"SEED": b"1", b"MODEL": erased(b"old"), b"SSH_TTY": erased(b"a")}
    monkeypatch.setenv("SEED", "2")
    monkeypatch.setenv("SSH_TTY", "b")
    monkeypatch.delenv("MODEL", raising=False)
    expected = {b"SEED": b"1", b"SSH_TTY": b"b"}
    for value in (None, "new"):
        if value:
            monkeypatch.setenv("MODEL", value)
            expected[b"MODEL"] = b"new"
        with pytest.raises(BadInput, match="in MODEL, which"):
            restore_environment(job, kept, force=False)
        assert restore_environment(job, kept, force=True) == expected
    monkeypatch.setenv("MODEL", "old")
    assert restore_environment(job, kept, force=False) == expected | {b"MODEL": b"old"}


@pytest.mark.parametrize(
    ("text", "seconds"), [("00:00:00", None), ("0-0", None), ("UNLIMITED", None), ("0:30", 30)]
)
def test_a_time_limit_means_what_it_does_in_slurm(text, seconds):
    assert check_time_limit(text) == seconds
