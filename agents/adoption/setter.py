"""Writes the weights and quotas of others' cgroups, and puts them back.

Nothing is written until its original is on disk. systemd's cgroups are set through systemd.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from rackbank.agents.adoption.hold import Hold
from rackbank.agents.adoption.ledger import Ledger, Original
from rackbank.agents.adoption.survey import Site
from rackbank.agents.adoption.systemd import Knob, NoSuchUnit, Refused, Systemd
from rackbank.agents.work.capacity import tightest_quota
from rackbank.agents.work.cgroup import Cgroup
from rackbank.banking.adoption.steering import Setting
from rackbank.banking.node.rule import LEAST_QUOTA_CPUS
from rackbank.topology.text.inputs import BadInput, Failure

Complain = Callable[[str, Exception], None]


class Setter:
    def __init__(self, ledger: Ledger, systemd: Systemd, complain: Complain) -> None:
        """`complain` hears of each cgroup that couldn't be set, by its path."""
        self._ledger, self._systemd, self._complain = ledger, systemd, complain

    def setting_of(self, site: Site) -> Setting:
        """As it is now."""
        cgroup = site.cgroup
        weight, quota = _value(cgroup, "weight"), _value(cgroup, "quota")
        setting = Setting(round(weight or cgroup.ordinary_weight), quota)
        if saved := self._saved(site, "weight"):
            setting.weight = setting.original_weight
            setting.original_weight = round(saved.value or cgroup.ordinary_weight)
        if saved := self._saved(site, "quota"):
            setting.quota = None if quota is None else round(quota / LEAST_QUOTA_CPUS)
            setting.original_quota = saved.value
        return setting

    def write(self, knob: Knob, values: Mapping[Site, int]) -> list[Site]:
        """Returns those that were written. Raises if the bus has failed."""
        originals = []
        for site in values:
            if not self._saved(site, knob):
                with self._tolerating(site.path):
                    originals.append(self._original(site, knob))
        try:
            self._ledger.add(originals)
        except OSError as error:  # Those that were saved earlier are still steered.
            for each in originals:
                self._complain(each.path, Failure(f"its {knob} can't be saved first ({error})"))
        written = []
        for site, value in values.items():
            if saved := self._saved(site, knob):
                with self._tolerating(site.path):
                    self._set(saved, site.cgroup, value)
                    written.append(site)
        return written

    def restore(self, originals: Iterable[Original], *, forget: bool = True) -> list[Original]:
        """Returns those that are as they were. The others stay in the ledger, for another try."""
        restored = []
        bus_fault: Failure | None = None
        for each in originals:
            try:
                if bus_fault is None or each.unit is None:
                    self._restore_unit(each)
            except Failure as error:
                self._complain(each.path, error)
                if isinstance(error, Refused):
                    continue
                bus_fault = error
            with self._tolerating(each.path):
                self._restore_file(each)  # Without systemd, this holds until it next sets the unit.
                if bus_fault is None or each.unit is None:
                    restored.append(each)
        if forget:
            self._ledger.remove(restored)
        return restored

    def _saved(self, site: Site, knob: Knob) -> Original | None:
        saved = self._ledger.originals.get((site.path, knob))
        return saved if saved and (saved.inode == site.inode or self._has_outlived(saved)) else None

    def _has_outlived(self, saved: Original) -> bool:
        """A service that starts again gets a new cgroup, and the weight that was last set."""
        return saved.unit is not None and self._systemd.has_drop_in(saved.unit, saved.knob)

    def _original(self, site: Site, knob: Knob) -> Original:
        cgroup = site.cgroup
        found = site.path, knob, cgroup.version, cgroup.cpu, site.inode, _value(cgroup, knob)
        if unit := site.unit:
            with contextlib.suppress(NoSuchUnit):
                known = self._systemd.get(unit, knob), self._systemd.has_drop_in(unit, knob)
                return Original(*found, unit, *known)
        return Original(*found)

    def _set(self, saved: Original, cgroup: Cgroup, value: int) -> None:
        if saved.unit:
            usec = round(value * LEAST_QUOTA_CPUS * 1e6)
            self._systemd.set(saved.unit, saved.knob, value if saved.knob == "weight" else usec)
        elif saved.knob == "weight":
            cgroup.set_weight(value)
        else:
            cpus = min(value * LEAST_QUOTA_CPUS, tightest_quota(cgroup.parent())[0])  # As v1 asks.
            cgroup.set_quota(cpus, cgroup.quota_period_usec())

    def _restore_unit(self, saved: Original) -> None:
        if saved.unit and (saved.is_still_there() or self._has_outlived(saved)):
            try:
                self._systemd.set(saved.unit, saved.knob, saved.unit_value)
            except Refused:
                if Path(saved.folder).exists():
                    raise
            finally:
                if not saved.had_drop_in:
                    self._systemd.remove_drop_in(saved.unit, saved.knob)

    def _restore_file(self, saved: Original) -> None:
        """For a unit too, as a container's runtime may have written past systemd."""
        cgroup = saved.cgroup
        if not (saved.is_still_there() and cgroup.has_weight()):
            return
        if saved.knob == "weight":
            if not cgroup.is_idle_class():  # The kernel has dropped our weight, and takes none.
                cgroup.set_weight(round(saved.value or cgroup.ordinary_weight))
        elif cgroup.quota() != saved.value:
            cgroup.set_quota(saved.value, cgroup.quota_period_usec())

    @contextlib.contextmanager
    def _tolerating(self, path: str) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, NoSuchUnit):  # Its work has just ended.
            pass
        except (OSError, Refused) as error:
            self._complain(path, error)


def restore_all(state: Path, complain: Complain) -> list[str]:
    """Returns the cgroups that are as they were."""
    ledger = Ledger(state)
    with Hold(state).turn_to_write() as has_turn, contextlib.closing(Systemd()) as systemd:
        try:
            ledger.refresh()
        except BadInput as error:
            complain("the originals are lost until a reboot", error)
        if ledger.has_lost_some():
            remedy = "reboot, or set those weights by hand and delete this file"
            complain(str(ledger.damaged_path), Failure(f"some originals were lost; {remedy}"))
        # An agent that is stuck will finish its writes, and then needs the originals itself.
        originals = list(ledger.originals.values())
        restored = Setter(ledger, systemd, complain).restore(originals, forget=has_turn)
    return sorted({each.path for each in restored})


def _value(cgroup: Cgroup, knob: Knob) -> float | None:
    if knob == "quota":
        return cgroup.quota()
    return cgroup.weight() if cgroup.has_weight() else None
