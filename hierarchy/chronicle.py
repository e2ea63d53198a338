"""What a member has seen happen, or been told of, for `rackbank events`."""

from collections.abc import Iterable

from rackbank.hierarchy.wire.requests import HAPPENING_CHARS_MAX, Happening

KEPT_MAX = 2000
"""Of members' comings and goings. As many of the operator's changes are kept beside them, so that
a restart of every node can't push those out."""
BY_OPERATOR = ("policy", "mode", "keys")
_WORDS_FOR_FATE = {"dead": "stopped answering", "left": "left", "back": "answers again"}


class Chronicle:
    __slots__ = ("_name", "added", "entries", "wall_now")

    def __init__(self, name: str, earlier: Iterable[Happening] = ()) -> None:
        self._name = name
        self.wall_now: float | None = None
        """Unix seconds, as the member is handed each event. Without a clock, nothing is noted."""
        self.added = 0
        self.entries: dict[Happening, int] = {}
        """Each with how many had been added before it."""
        self.add(earlier)

    def note(self, kind: str, subject: str, text: str) -> None:
        if self.wall_now is not None:
            time = round(max(0.0, self.wall_now), 3)
            self.add([Happening(time, kind, subject, self._name, text[:HAPPENING_CHARS_MAX])])

    def note_child(self, child: str, fate: str) -> None:
        if not child.startswith("/"):
            self.note(fate, child, f"{child} {_WORDS_FOR_FATE[fate]}")
        elif fate != "left":  # Only its manager has, and the takeover says so.
            self.note(fate, child, f"all of {child} {_WORDS_FOR_FATE[fate]}")

    def add(self, happenings: Iterable[Happening]) -> None:
        for each in happenings:
            if each not in self.entries:
                self.entries[each] = self.added
                self.added += 1
        if len(self.entries) > KEPT_MAX:
            for by_operator in (True, False):
                kin = [each for each in self.entries if (each.kind in BY_OPERATOR) == by_operator]
                for each in in_order(kin)[:-KEPT_MAX]:
                    del self.entries[each]

    def since(self, added: int) -> list[Happening]:
        return in_order(each for each, before in self.entries.items() if before >= added)


def in_order(happenings: Iterable[Happening]) -> list[Happening]:
    return sorted(happenings, key=lambda each: each.time)
