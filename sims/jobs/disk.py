"""A simulated holder's disk."""

from typing import assert_never

from rackbank.scheduling import events
from rackbank.scheduling.jobs import journal
from rackbank.scheduling.wire.jobs import Record
from rackbank.scheduling.wire.vms import Papers


class Disk:
    def __init__(self) -> None:
        self.records: dict[str, Record] = {}
        self.journals: dict[str, bytearray] = {}
        self.vms: dict[str, Papers] = {}

    def kept(self) -> tuple[events.Kept, ...]:
        return tuple(self._kept(record) for record in self.records.values())

    def do(self, work: events.DiskWork, *, is_full: bool) -> bytes | None:
        match work:
            case events.Read():
                return bytes(self.journals.get(work.job, b"")[work.offset :][: work.count])
            case events.Erase():
                self.records.pop(work.job, None)
                self.journals.pop(work.job, None)
            case events.Write():
                self.journals.setdefault(work.job, bytearray())[work.offset :] = (
                    b"" if is_full else work.data
                )
                return None if is_full and work.data else b""
            case events.Save():
                if is_full:
                    return None
                self.records[work.record.job.id] = work.record
            case events.SaveVm():
                if is_full:
                    return None
                self.vms[work.papers.vm.id] = work.papers
            case events.EraseVm():
                self.vms.pop(work.id, None)
            case _:
                assert_never(work)
        return b""

    def _kept(self, record: Record) -> events.Kept:
        data = bytes(self.journals.get(record.job.id, b""))
        return events.Kept(record, journal.starts_in(data), len(data))
