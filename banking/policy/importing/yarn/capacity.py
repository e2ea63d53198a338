"""The capacity scheduler's queues.

The tree comes only from the `queues` lists: many other keys look like a queue's and are not.
"""

import re
from collections.abc import Iterable

from rackbank.banking.policy.importing.draft import Draft, ImportRemarks
from rackbank.banking.policy.importing.numbers import NUMBER, set_bounds
from rackbank.banking.policy.importing.yarn.division import divide, parse_capacity
from rackbank.banking.policy.importing.yarn.properties import PREFIX, Property
from rackbank.banking.policy.importing.yarn.queues import (
    Acl,
    add_queue,
    admit,
    parse_acl,
    warn_of_unlisted_children,
)
from rackbank.banking.policy.importing.yarn.resources import CLUSTER, Resources, parse_bound
from rackbank.banking.policy.tree import Amount
from rackbank.topology.text.inputs import BadInput, quoted

_ON_DEMAND = "auto-create-child-queue.enabled", "auto-queue-creation-v2.enabled"
_SHOWS_A_QUEUE = re.compile(r"capacity|queues|accessible-node-labels|auto-[\w-]+\.enabled")
_HOLDS_SETTINGS = re.compile(r"-template$|^accessible-node-labels$")


def read(properties: Iterable[Property], remarks: ImportRemarks) -> Draft:
    return _Reader(properties, remarks).root


class _Reader:
    def __init__(self, properties: Iterable[Property], remarks: ImportRemarks) -> None:
        self._remarks = remarks
        self._unread: dict[str, Property] = {}
        for each in properties:
            if each.name.startswith(PREFIX):
                self._store(each.name.removeprefix(PREFIX), each)
        top = self._unread.get("root.queues")
        if not (top and top.value.replace(",", "").strip()):
            raise BadInput(
                f"{remarks.source}: {PREFIX}root.queues: missing or empty; give the "
                "capacity-scheduler.xml that lists the queues, or the fair scheduler's own file"
            )
        self.root = Draft("root", "root", top.place)
        self._queues = {"root": self.root}
        self._take(self.root, "capacity")  # Always the whole cluster.
        if (cap := self._maximum(self.root, CLUSTER) or CLUSTER) != CLUSTER:
            remarks.leave_out("maximum-capacity of root")
        self._descend(self.root, cap)
        submit, administer = map(self._acls, ("acl_submit_applications", "acl_administer_queue"))
        admit(self.root, submit, administer, remarks)
        self._warn_of_unread()

    def _store(self, key: str, stated: Property) -> None:
        earlier = self._unread.get(key, stated)
        self._unread[key] = kept = earlier if earlier.is_final else stated
        if earlier.value.strip() != stated.value.strip():
            self._remarks.warn(
                "settings are repeated",
                stated.place,
                f"{quoted(key)} is set twice; {quoted(kept.value.strip())} counts, as in YARN",
            )

    def _take(self, queue: Draft, setting: str) -> Property | None:
        """Hadoop takes an empty value for none."""
        stated = self._unread.pop(f"{queue.origin}.{setting}", None)
        return stated if stated and stated.value.strip() else None

    def _descend(self, parent: Draft, cap: Amount) -> None:
        """`cap` is the most that the parent may have, by its own maximum or one above it."""
        self._note_behaviour(parent)
        if not (listing := self._take(parent, "queues")):
            return
        for name in dict.fromkeys(filter(None, map(str.strip, listing.value.split(",")))):
            queue = add_queue(parent, name, listing.place, self._remarks)
            self._queues[queue.origin] = queue
        divide(parent, {each: self._capacity(each) for each in parent.children}, self._remarks)
        for queue in parent.children:
            own = self._maximum(queue, cap)
            set_bounds(queue, queue.min, None if own == cap else own, self._remarks)
            self._descend(queue, own or cap)

    def _capacity(self, queue: Draft) -> Resources:
        if stated := self._take(queue, "capacity"):
            queue.place = stated.place
            with self._remarks.at(stated.place):
                return parse_capacity(stated.value, self._remarks)
        self._remarks.warn(
            "queues have no capacity",
            queue.place,
            f"{quoted(queue.origin)} has no capacity, so its share is 0",
        )
        return Resources()

    def _maximum(self, queue: Draft, cap_above: Amount) -> Amount | None:
        stated = self._take(queue, "maximum-capacity")
        if not stated or re.fullmatch(r"-1(\.0*)?", text := stated.value.strip()):
            return None
        if re.fullmatch(rf"{NUMBER}\s*%?", text):
            text = text.removesuffix("%") + "%"
        elif not text.startswith("["):
            raise self._remarks.fault(
                stated.place,
                f"maximum-capacity {quoted(text)} won't do; write a percentage such as 80, -1 for "
                'none, or "[memory=4096,vcores=4]"',
            )
        return parse_bound(text, "maximum-capacity", stated.place, cap_above, self._remarks)

    def _note_behaviour(self, queue: Draft) -> None:
        def says(setting: str, value: str) -> bool:
            stated = self._take(queue, setting)
            return stated is not None and stated.value.strip().lower() == value

        if says("state", "stopped"):
            self._remarks.warn(
                "queues are stopped",
                queue.place,
                f"{quoted(queue.origin)} is stopped in YARN, but its class takes new work",
            )
        if [setting for setting in _ON_DEMAND if says(setting, "true")]:
            warn_of_unlisted_children(queue, self._remarks)

    def _acls(self, setting: str) -> dict[Draft, Acl]:
        acls = {}
        for queue in self._queues.values():
            # Here a blank is a value: it admits nobody.
            if (stated := self._unread.pop(f"{queue.origin}.{setting}", None)) and stated.value:
                acls[queue] = parse_acl(stated.value, stated.place, self._remarks)
        return acls

    def _warn_of_unread(self) -> None:
        unlisted: dict[tuple[str, str], Property] = {}
        others = set()
        for key, stated in self._unread.items():
            path, _, setting = key.partition(".")
            if path != "root":
                self._remarks.leave_out(path)
                continue
            while (part := setting.partition("."))[1] and f"{path}.{part[0]}" in self._queues:
                path, setting = f"{path}.{part[0]}", part[2]
            name, _, rest = setting.partition(".")
            if _SHOWS_A_QUEUE.fullmatch(rest) and not _HOLDS_SETTINGS.search(name):
                unlisted.setdefault((path, name), stated)
            else:
                others.add((path, name, name if "-" in name else setting))
        for path, name, setting in others:
            if (path, name) not in unlisted:
                self._remarks.leave_out(setting)
        for (path, name), stated in unlisted.items():
            self._remarks.warn(
                "queues are in no list",
                stated.place,
                f"{quoted(f'{path}.{name}')} is left out, as in YARN, since "
                f"{quoted(f'{path}.queues')} doesn't list it",
            )
