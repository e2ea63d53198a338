"""Parsers for sizes such as `64M`, byte ranges such as `0:64M`, and bit rates such as `10G`."""

import re

from rackbank.common.errors import BadInput, quoted

BYTES_MAX = 2**63 - 1
_POWERS = {"": 0, "K": 1, "M": 2, "G": 3, "T": 4, "P": 5}
_NUMBER = r"\s*([0-9]{1,20}(?:\.[0-9]{1,20})?)\s*([KMGTP]?)"


def parse_size(text: str) -> int:
    """Returns bytes. `1K` is 1,024."""
    if match := re.fullmatch(_NUMBER + r"(?:i?B)?\s*", text, re.I):
        number = float(match[1]) if "." in match[1] else int(match[1])
        if (size := int(number * 1024 ** _POWERS[match[2].upper()])) <= BYTES_MAX:
            return size
    raise BadInput(f"{quoted(text)} is not a size; write bytes, or a number such as 64M or 2G")


def format_size(size: int) -> str:
    """A size to about three figures, such as `1.5G`."""
    unit = next((unit for unit in "PTGMK" if size >= 1024 ** _POWERS[unit]), "")
    number = size / 1024 ** _POWERS[unit]
    return f"{number:.{1 if number < 100 else 0}f}".removesuffix(".0") + unit


def parse_range(text: str) -> tuple[int, int]:
    """Parses `START:END`, where END is exclusive. Either may be left out."""
    start, colon, end = text.partition(":")
    if not colon:
        raise BadInput(f"{quoted(text)} is not a range; write START:END, as in 0:64M")
    first = parse_size(start) if start.strip() else 0
    return checked_range((first, parse_size(end) if end.strip() else None))


def checked_range(byte_range: tuple[int, int | None] | None) -> tuple[int, int]:
    """Validates a byte range, and fills in a missing range or end."""
    start, end = byte_range or (0, None)
    end = BYTES_MAX if end is None else min(end, BYTES_MAX)
    if not 0 <= start <= end:
        raise BadInput(f"the range {start}:{end} runs backwards; give 0 or more, then its end")
    return start, end


def parse_rate(text: str) -> float:
    """Returns bits per second. `1K` is 1,000."""
    if match := re.fullmatch(_NUMBER.replace("KMGTP", "KMGTk") + r"(?:b/s|bps|bit/s)?\s*", text):
        return float(match[1]) * float(1000 ** _POWERS[match[2].upper()])
    raise BadInput(f'{quoted(text)} won\'t do; write bits a second, such as "10M" or "1G"')
