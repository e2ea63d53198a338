"""Parses times and durations as people type them, such as `2h` or `yesterday 14:05`.

A regular expression decides which forms are accepted, because dateparser would guess at ambiguous
ones such as 1/2/2026. dateparser then resolves named days and months ago. A time that daylight
saving skipped or repeated is refused. A `zone` of None means this machine's zone, which `TZ`
overrides.
"""

import contextlib
import re
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from typing import Any

from rackbank.common.errors import BadInput, quoted

TimeLike = str | float | datetime
"""A time as a user typed it, in Unix seconds, or as a datetime."""

_UNITS_S = {
    name: seconds
    for names, seconds in (
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86_400),
        ("w week weeks", 7 * 86_400),
    )
    for name in names.split()
}
_TERM = re.compile(r"([0-9]+(?:\.[0-9]+)?) ?([a-z]+) ?")
_SLURM_FORMS = (
    re.compile(r"(?P<d>[0-9]+)-(?P<h>[0-9]+)(?::(?P<m>[0-9]+)(?::(?P<s>[0-9]+))?)?"),
    re.compile(r"(?:(?P<h>[0-9]+):)?(?P<m>[0-9]+):(?P<s>[0-9]+)"),
)
_MONTHS = re.compile(r"([0-9]+) ?(?:(mo|months?)|y|years?)")
_NAMED_DAY = (
    "today|yesterday|monday|tuesday|wednesday|thursday|friday|saturday|sunday"
    "|mon|tue|wed|thu|fri|sat|sun"
)
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\bnoon\b", "12:00"),
        (r"\bmidnight\b", "00:00"),
        (rf"^(.+) ({_NAMED_DAY})$", r"\2 \1"),
        (r"(?:utc|gmt)([+-])([0-9](?::[0-9]{2})?)$", r" \g<1>0\2"),
        (r" *(?:utc|gmt)(?=[+-])| +", " "),
    )
]
"""Substitutions that turn other ways to write a time into the form of `_DAY_AND_CLOCK`."""
_DAY = rf"{_NAMED_DAY}|[0-9]{{4}}[-/][0-9]{{1,2}}[-/][0-9]{{1,2}}(?![0-9])"
_DAY_AND_CLOCK = re.compile(
    rf"(?P<day>{_DAY})?(?: at |, |[ t])?"
    r"(?:(?P<hour>[0-9]{1,2})(?P<rest>:[0-9]{2}(?::[0-9]{2}(?:[.,][0-9]+)?)?)?"
    r" ?(?P<half>[ap]m)?)? ?(?P<offset>z|utc|gmt|[+-][0-9]{2}(?::?[0-9]{2})?)?"
)
_MONTH_NAMES = (
    "january february march april may june july august september october november december"
)
_MONTH_NUMBERS = {"sept": 9} | {
    spelling: number
    for number, name in enumerate(_MONTH_NAMES.split(), 1)
    for spelling in (name, name[:3])
}
_NAMED_MONTH = re.compile(rf"({'|'.join(_MONTH_NUMBERS)}),?(?: ([0-9]{{4}}))?")
_NUMBERED_MONTH = re.compile(r"([0-9]{4})[-/]([0-9]{1,2})")
_THIS_OR_LAST = re.compile(r"(this|last) (week|month|year)")
_UNIX_SECONDS = re.compile(r"@?([0-9]{10}(?:\.[0-9]+)?)")
_CHARS_MAX = 64
_YEARS = range(1971, 3000)
_UNIX_S_MAX = 32e9
_DURATION_S_MAX = 50 * 366 * 86_400


def parse_duration(text: str, examples: str = "90m, 2h or 7d") -> float:
    """The seconds in `90s`, `2h`, `1h30m` or `7 days`. A day is 24 hours, whatever clocks did."""
    _refuse_capital_m(text)
    seconds = _duration_s(_normalize(text))
    if seconds is None or not 0 < seconds <= _DURATION_S_MAX:
        raise BadInput(
            f"{quoted(text)} is not a length of time, above 0 and up to 50 years; "
            f"write it as {examples}"
        )
    return seconds


def parse_seconds(text: str) -> float:
    """A duration, a bare number of seconds, or Slurm's MM:SS, HH:MM:SS or D-HH[:MM[:SS]]."""
    for form in _SLURM_FORMS:
        if match := form.fullmatch(_normalize(text)):
            return float(sum(int(n) * _UNITS_S[unit] for unit, n in match.groupdict("0").items()))
    if text.strip().replace(".", "", 1).isdecimal():
        return float(text)
    return parse_duration(text, "90m, 2h or 7d, in seconds, or as HH:MM:SS or D-HH:MM:SS")


def exact_duration(seconds: float) -> str:
    """A duration as a file would write it, such as `7d` or `90m`, in the largest unit that fits."""
    for unit, unit_s in (("d", 86_400), ("h", 3600), ("m", 60)):
        if seconds and seconds % unit_s == 0:
            return f"{seconds / unit_s:.0f}{unit}"
    return f"{seconds:.12g}s"


def parse_time(text: str, now: datetime | float, zone: tzinfo | None = None) -> datetime:
    """Parses an instant, in `zone` unless the text gives an offset.

    A duration means that long ago. A weekday, or a time of day alone, means the latest one that has
    passed. A week, a month or a year means its start.
    """
    now = (now if isinstance(now, datetime) else datetime.fromtimestamp(now, UTC)).astimezone(UTC)
    _refuse_capital_m(text)
    plain = _normalize(text)
    ago = re.sub(r"^(now ?)?- ?| ago$", "", plain)
    try:
        if plain == "now":
            moment = now.astimezone(zone)
        elif (ago_s := _duration_s(ago)) is not None:
            moment = (now - timedelta(seconds=ago_s)).astimezone(zone)
        elif match := _MONTHS.fullmatch(ago):
            moment = _months_before(now, int(match[1]) * (1 if match[2] else 12), zone)
        elif match := _UNIX_SECONDS.fullmatch(plain):
            moment = datetime.fromtimestamp(float(match[1]), UTC).astimezone(zone)
        elif days := _days_of(plain, now.astimezone(zone).date()):
            moment = _start_of(days[0], zone)
        else:
            moment = _parse_calendar_time(text, now, zone)
        if moment.year in _YEARS:
            return moment
    except (ValueError, OverflowError, OSError):
        pass
    raise BadInput(
        f'{quoted(text)} is not a time from 1971 on; write it as 2h, 14:05, "yesterday 14:05" '
        "or 2026-03-01T14:05+01:00"
    )


def parse_calendar_span(
    text: str, now: float, zone: tzinfo | None = None
) -> tuple[datetime, datetime]:
    """The start and the end of a day, a week, a month or a year, such as `last month`."""
    plain = _normalize(text)
    if re.fullmatch(_DAY, plain):
        day = parse_time(text, now, zone).date()
        return _start_of(day, zone), _start_of(day + timedelta(days=1), zone)
    with contextlib.suppress(ValueError):
        days = _days_of(plain, datetime.fromtimestamp(now, zone).date())
        if days and days[0].year in _YEARS:
            return _start_of(days[0], zone), _start_of(days[1], zone)
    raise BadInput(
        f"{quoted(text)} is not a day, a week, a month or a year; write it as yesterday, "
        '"last week", "last month", november or 2026-11'
    )


def to_datetime(when: TimeLike, now: float) -> datetime:
    if isinstance(when, datetime | str):
        return parse_time(when if isinstance(when, str) else when.isoformat(), now)
    if not 0 <= when < _UNIX_S_MAX:
        raise BadInput(f"{quoted(when)} is not a time; give Unix seconds, from 0")
    return datetime.fromtimestamp(when, UTC).astimezone()


def describe_zone(moment: datetime) -> str:
    """The time zone in words, such as `CET, UTC+01:00`."""
    offset = f"UTC{_offset_of(moment)}" if moment.utcoffset() else "UTC"
    name = moment.tzname() or ""
    return f"{name}, {offset}" if name.isalpha() and name != "UTC" else offset


def describe_zones(*moments: datetime) -> str:
    """The time zones at a span's two ends, which differ if the clocks changed during the span."""
    return " to ".join(dict.fromkeys(map(describe_zone, moments)))


def _normalize(text: str) -> str:
    return " ".join(text.lower().split()) if len(text) <= _CHARS_MAX else ""


def _refuse_capital_m(text: str) -> None:
    """`M` is ambiguous: to systemd and Grafana it means months."""
    if re.search(r"[0-9] ?M\b", text):
        raise BadInput(f"the M in {quoted(text)} could be minutes or months; write min or mo")


def _months_before(now: datetime, months: int, zone: tzinfo | None) -> datetime:
    """On the same day of the month, or on the month's last day if it has no such day."""
    return _possible_instants(_parse_phrase(f"{months} months ago", now.astimezone(zone)), zone)[0]


def _parse_phrase(phrase: str, base: datetime) -> datetime:
    """The wall-clock time that an English phrase means, relative to `base`."""
    import dateparser  # It takes 13 MB and a third of a second.

    # No offset is applied here, so any fixed zone will do.
    settings: Any = {"TIMEZONE": "UTC", "PREFER_DATES_FROM": "past"}
    settings["RELATIVE_BASE"] = base.replace(tzinfo=None)
    if (parsed := dateparser.parse(phrase, languages=["en"], settings=settings)) is None:
        raise ValueError(phrase)
    return parsed.replace(tzinfo=None)


def _duration_s(plain: str) -> float | None:
    terms = _TERM.findall(plain)
    if not terms or _TERM.sub("", plain) or any(unit not in _UNITS_S for _, unit in terms):
        return None
    return sum(float(number) * _UNITS_S[unit] for number, unit in terms)


def _parse_calendar_time(text: str, now: datetime, zone: tzinfo | None) -> datetime:
    plain = _normalize(text)
    for pattern, replacement in _REWRITES:
        plain = pattern.sub(replacement, plain)
    match = _DAY_AND_CLOCK.fullmatch(plain)
    if not match or not (match["day"] or match["rest"] or match["half"]):
        moment = datetime.fromisoformat(text.strip()[:_CHARS_MAX])  # ISO's rarer forms.
        return moment if moment.tzinfo else _unique_instant(moment, zone, text)
    if offset := match["offset"]:
        if offset.startswith("-") and match.start("offset") == match.end("day"):
            raise ValueError(offset)  # In 2026-03-01-14:05, it is more likely the time of day.
        zone = UTC if offset.isalpha() else time.fromisoformat(f"00:00{offset}").tzinfo
    clock, local = _time_of_day(match), now.astimezone(zone)
    has_passed = clock <= local.time()
    day_text = match["day"] or ("today" if has_passed else "yesterday")
    if day_text[0].isdigit():
        day = date(*map(int, re.split("[-/]", day_text)))
    else:
        # To dateparser, a past weekday is never the day of `base`.
        may_be_today = has_passed and day_text not in ("today", "yesterday")
        day = _parse_phrase(day_text, local + timedelta(days=may_be_today)).date()
    if match["hour"] is None:
        return _start_of(day, zone)
    return _unique_instant(datetime.combine(day, clock), zone, text)


def _days_of(plain: str, today: date) -> tuple[date, date] | None:
    """The first day of the week, month or year that the text names, and that of the next."""
    year, month, months = today.year, today.month, 1
    if match := _THIS_OR_LAST.fullmatch(plain):
        back = match[1] == "last"
        if match[2] == "week":
            monday = today - timedelta(days=today.weekday() + 7 * back)
            return monday, monday + timedelta(days=7)
        month, months = (1 - 12 * back, 12) if match[2] == "year" else (month - back, 1)
    elif match := _NAMED_MONTH.fullmatch(plain):
        month = _MONTH_NUMBERS[match[1]]
        year = int(match[2] or year - (month > today.month))
    elif (match := _NUMBERED_MONTH.fullmatch(plain)) and 1 <= int(match[2]) <= 12:
        year, month = int(match[1]), int(match[2])
    else:
        return None
    first, end = (date(year + m // 12, m % 12 + 1, 1) for m in (month - 1, month - 1 + months))
    return first, end


def _start_of(day: date, zone: tzinfo | None) -> datetime:
    """Some zones skip or repeat midnight, and the day begins all the same."""
    instants = _possible_instants(datetime.combine(day, time()), zone)
    return next(each for each in instants if each.date() >= day)


def _time_of_day(match: re.Match[str]) -> time:
    hour = int(match["hour"] or 0)
    if match["half"]:
        if not 1 <= hour <= 12:
            raise ValueError(hour)
        hour = hour % 12 + 12 * (match["half"] == "pm")
    return time.fromisoformat(f"{hour:02}{match['rest'] or ':00'}")


def _possible_instants(naive: datetime, zone: tzinfo | None) -> list[datetime]:
    """The instants that a wall-clock time can mean, in order: two if the clocks changed then."""
    instants = sorted({naive.replace(tzinfo=zone, fold=fold).timestamp() for fold in (0, 1)})
    return [datetime.fromtimestamp(each, UTC).astimezone(zone) for each in instants]


def _unique_instant(naive: datetime, zone: tzinfo | None, text: str) -> datetime:
    """The one instant that a wall-clock time means. Refuses a skipped or repeated time."""
    first, *others = _possible_instants(naive, zone)
    if not others:
        return first
    if first.replace(tzinfo=None) != naive:
        raise BadInput(f"{quoted(text)} never came, as the clocks went forward; give another time")
    raise BadInput(
        f"{quoted(text)} came twice, as the clocks went back; "
        f"add {_offset_of(first)} for the first, or {_offset_of(others[0])} for the second"
    )


def _offset_of(moment: datetime) -> str:
    digits = moment.strftime("%z")
    return f"{digits[:3]}:{digits[3:5]}"
