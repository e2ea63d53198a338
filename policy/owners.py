"""`Owner`, the user to whom some work belongs, and the encoding of its name in a class name.

A directory may hold any name, such as `DOM\\ana` or `ana$`. What a class name can't hold is
percent-encoded, as in a URL, so two owners never get the same spelling. A spelling that rackbank
has made up contains `~`, which an owner's own name never does once it is encoded.
"""

import hashlib
import re
import unicodedata
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import quote, unquote

USER, GROUP, NAMESPACE, ACCOUNT = "{user}", "{group}", "{namespace}", "{account}"
VARIABLES = (USER, GROUP, NAMESPACE, ACCOUNT)
"""The parts of a template's name that stand for an owner."""

NO_OWNER = "no~owner"
"""The instance for work that belongs under a template, and to no single owner."""
PART_BYTES_MAX = 64
"""A longer spelling is cut, and ends in a hash of the whole name."""
_HASH_CHARS = 16

_NAME_PART = re.compile(r"\w[\w.@+-]*")
_MADE_UP = re.compile(r"[\w.@+%-]+~\w*")


class Account(NamedTuple):
    """A user or a group. The name is empty if the directory has none for the id."""

    id: int
    name: str = ""

    @property
    def names(self) -> tuple[str, ...]:
        """The ways in which a policy may list the account."""
        return (self.name, str(self.id)) if self.name else (str(self.id),)


@dataclass(frozen=True, slots=True)
class Owner:
    """The user to whom some work belongs, with that user's groups, the primary one first."""

    user: Account
    groups: tuple[Account, ...] = ()
    is_system: bool = False
    """Whether the account is root's or a service's, and not a person's."""

    @property
    def group_names(self) -> tuple[str, ...]:
        return tuple(name for group in self.groups for name in group.names)

    def part_for(self, variable: str) -> str:
        """What a template's variable stands for, in this owner's instance."""
        if variable == USER:
            return encode_part(self.user.name) or f"uid~{self.user.id}"
        if variable != GROUP or not self.groups:
            return NO_OWNER
        return encode_part(self.groups[0].name) or f"gid~{self.groups[0].id}"


def is_name_part(text: str) -> bool:
    """Whether the text is valid, with no encoding, between two slashes of a class name."""
    # Many scripts need combining marks, which a regular expression doesn't count as letters.
    letters = "".join(c for c in text if unicodedata.category(c)[0] != "M")
    return _NAME_PART.fullmatch(letters) is not None


def encode_part(name: str) -> str:
    """An owner's name, as a part of a class name."""
    pieces = [
        char if is_name_part(f"a{char}" if place else char) else _percent_encoded(char)
        for place, char in enumerate(name)
    ]
    if len("".join(pieces).encode()) <= PART_BYTES_MAX:
        return "".join(pieces)
    del pieces[PART_BYTES_MAX:]
    while len("".join(pieces).encode()) >= PART_BYTES_MAX - _HASH_CHARS:
        pieces.pop()
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()
    return f"{''.join(pieces)}~{digest[:_HASH_CHARS]}"


def decode_part(part: str) -> str:
    """The owner's name that a part spells. A cut name, or an id with no name, stays as it is."""
    return unquote(part.removesuffix("~"), errors="surrogateescape")


def is_owner_part(part: str) -> bool:
    """Whether some owner's instance could have this last part."""
    if "~" not in part:
        return bool(part) and encode_part(decode_part(part)) == part
    letters = "".join(c for c in part if unicodedata.category(c)[0] != "M")
    return bool(_MADE_UP.fullmatch(letters)) and len(part.encode()) <= PART_BYTES_MAX + 1


def _percent_encoded(char: str) -> str:
    if char.isascii():
        return f"%{ord(char):02X}"
    # Python reads a byte that isn't UTF-8 as one of these surrogates.
    is_raw_byte = "\udc80" <= char <= "\udcff"
    return quote(char, errors="surrogateescape" if is_raw_byte else "surrogatepass")
