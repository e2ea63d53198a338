"""Parsing times and durations."""

import time
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from rackbank.clients import BadInput
from rackbank.common.times import (
    describe_zone,
    parse_calendar_span,
    parse_duration,
    parse_seconds,
    parse_time,
)

NOW = datetime.fromisoformat("2026-03-29T12:00+02:00")
"""In Berlin, the clocks went forward ten hours ago."""


@pytest.fixture(params=["given", "of the machine"])
def berlin(request, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "Europe/Berlin" if request.param != "given" else "Asia/Tokyo")
        time.tzset()
        yield ZoneInfo("Europe/Berlin") if request.param == "given" else None
    time.tzset()


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("now", "2026-03-29T12:00:00+02:00"),
        ("2h", "2026-03-29T10:00:00+02:00"),
        ("Last Month", "2026-02-01T00:00:00+01:00"),
        ("this month", "2026-03-01T00:00:00+01:00"),
        ("last week", "2026-03-16T00:00:00+01:00"),
        ("march", "2026-03-01T00:00:00+01:00"),
        ("apr", "2025-04-01T00:00:00+02:00"),
        ("November 2024", "2024-11-01T00:00:00+01:00"),
        ("1h30m ago", "2026-03-29T10:30:00+02:00"),
        ("1 day", "2026-03-28T11:00:00+01:00"),
        ("-7d", "2026-03-22T11:00:00+01:00"),
        ("9:05", "2026-03-29T09:05:00+02:00"),
        ("14:05", "2026-03-28T14:05:00+01:00"),
        (" Yesterday  14:05 ", "2026-03-28T14:05:00+01:00"),
        ("yesterday at 2:05pm", "2026-03-28T14:05:00+01:00"),
        ("today", "2026-03-29T00:00:00+01:00"),
        ("09:00 UTC", "2026-03-29T09:00:00+00:00"),
        ("2026-01-05", "2026-01-05T00:00:00+01:00"),
        ("2026-01-05 14:05:09", "2026-01-05T14:05:09+01:00"),
        ("2026-01-05T14:05Z", "2026-01-05T14:05:00+00:00"),
        ("2026-01-05T14:05:00.5-0330", "2026-01-05T14:05:00.500000-03:30"),
        ("now-2h", "2026-03-29T10:00:00+02:00"),
        ("1mo", "2026-02-28T12:00:00+01:00"),
        ("13 months ago", "2025-02-28T12:00:00+01:00"),
        ("1y", "2025-03-29T12:00:00+01:00"),
        ("2:05 PM yesterday", "2026-03-28T14:05:00+01:00"),
        ("yesterday, noon", "2026-03-28T12:00:00+01:00"),
        ("Friday 14:05", "2026-03-27T14:05:00+01:00"),
        ("mon", "2026-03-23T00:00:00+01:00"),
        ("sunday 11:00", "2026-03-29T11:00:00+02:00"),
        ("sunday 13:00", "2026-03-22T13:00:00+01:00"),
        ("2026-02", "2026-02-01T00:00:00+01:00"),
        ("2026/1/5 9:05", "2026-01-05T09:05:00+01:00"),
        ("2026-01-05 14:05 UTC+05:30", "2026-01-05T14:05:00+05:30"),
        ("2026-01-05 14:05 GMT-5", "2026-01-05T14:05:00-05:00"),
        ("2026-01-05 -05:00", "2026-01-05T00:00:00-05:00"),
        ("1767618300", "2026-01-05T14:05:00+01:00"),
        ("20260105T1405", "2026-01-05T14:05:00+01:00"),
        ("2025-10-26 02:30 +01:00", "2025-10-26T02:30:00+01:00"),
    ],
)
def test_times_are_read_as_people_type_them(berlin, text, meant):
    assert parse_time(text, NOW, berlin).isoformat() == meant


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("today 02:30", "never came"),
        ("1M", "minutes or months"),
        *((each, "is not a time") for each in ("2026-03-01-14:05", "9999y", "2026-13", "1/2/2026")),
        ("2025-10-26 02:30", r"came twice.*\+02:00 for the first, or \+01:00"),
        *((each, "is not a time") for each in ("", "7", "25:00", "13pm", "2026-02-30", "soon")),
        *((each, "is not a time") for each in ("9" * 40 + "d", "0001-01-01", "2h\0", "x" * 9999)),
    ],
    ids=lambda text: text[:20],
)
def test_a_time_that_is_none_or_two_is_refused(berlin, text, said):
    with pytest.raises(BadInput, match=said):
        parse_time(text, NOW, berlin)


def test_a_day_whose_midnight_was_skipped_still_begins():
    began = parse_time("2018-11-04", NOW, ZoneInfo("America/Sao_Paulo"))
    assert began.isoformat() == "2018-11-04T01:00:00-02:00"


def test_the_zone_is_named(berlin):
    zones = [describe_zone(parse_time(t, NOW, berlin)) for t in ("now", "9:00Z", "9:00+05:30")]
    assert zones == ["CEST, UTC+02:00", "UTC", "UTC+05:30"]


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90", 90),
        ("30:00", 1800),
        ("48:00:01", 172_801),
        ("2-12", 216_000),
        ("1-0:30", 88_200),
        ("1-02:03:04", 93_784),
    ],
)
def test_seconds_may_be_written_as_in_slurm(text, seconds):
    assert parse_seconds(text) == seconds


def test_durations():
    assert [*map(parse_duration, ("90s", "1.5h", "1 week"))] == [90, 5400, 604_800]
    for text in ("", "7", "0s", "-2h", "2 fortnights", "1e9d", "99999w"):
        with pytest.raises(BadInput):
            parse_duration(text)


@pytest.mark.parametrize(
    ("text", "first", "end"),
    [
        ("today", "2026-03-29T00:00:00+01:00", "2026-03-30T00:00:00+02:00"),
        ("this week", "2026-03-23T00:00:00+01:00", "2026-03-30T00:00:00+02:00"),
        ("2025-12", "2025-12-01T00:00:00+01:00", "2026-01-01T00:00:00+01:00"),
        ("last year", "2025-01-01T00:00:00+01:00", "2026-01-01T00:00:00+01:00"),
    ],
)
def test_a_calendar_span_runs_from_midnight_to_midnight(berlin, text, first, end):
    found = parse_calendar_span(text, NOW.timestamp(), berlin)
    assert [each.isoformat() for each in found] == [first, end]


@pytest.mark.parametrize("text", ["7d", "14:05", "2026-13", "may 0000", "dec 9999", "next month"])
def test_other_times_are_not_calendar_spans(text):
    with pytest.raises(BadInput):
        parse_calendar_span(text, NOW.timestamp())
