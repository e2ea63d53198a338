"""The root's copy of one job's backlog."""

from dataclasses import dataclass

from rackbank.scheduling.staging.catalogue import Catalogue, File
from rackbank.scheduling.wire import data


@dataclass(slots=True)
class Want:
    file: File
    count: int = 0


class Wants:
    def __init__(self, catalogue: Catalogue, reader: data.Reader) -> None:
        self._catalogue, self.reader = catalogue, reader
        self.serial = 0
        self.by_input: dict[int, Want] = {}
        self.waited_s = 0.0
        """It rises while the job passes up room in the hope of better, and falls otherwise."""
        self.is_holding_out = False
        self.staged_at = 0.0

    def apply(self, backlog: data.Backlog) -> None:
        self.serial, counts, inputs = backlog.serial, dict(backlog.counts), dict(backlog.inputs)
        if backlog.access is not None:
            counts = dict.fromkeys(self.by_input, 0) | counts
        for number, count in counts.items():
            if number not in self.by_input and number in inputs:
                file = self._catalogue.want(inputs[number], self.reader)
                self.by_input[number] = Want(file)
            if number in self.by_input:
                self._set(number, count)

    def clear(self) -> None:
        for number in list(self.by_input):
            self._set(number, 0)

    def _set(self, number: int, count: int) -> None:
        want = self.by_input[number]
        want.file.popularity += count - want.count
        want.count = count
        if not count:
            del self.by_input[number]
            self._catalogue.let_go(want.file)
