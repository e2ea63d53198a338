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


def read(properties: Iterable[Property], diagnostics: ImportRemarks) -> Draft:
    return _CapacityReader(properties, diagnostics).root


class _CapacityReader:
    """Builds the tree of classes from the capacity scheduler's properties.

    The tree comes only from the `queues` lists, since many other keys look like a queue's and are
    not. Each property is removed as it is used, and those left over get warnings.
    """

    def __init__(self, properties: Iterable[Property], diagnostics: ImportRemarks) -> None:
        self._diagnostics = diagnostics
        self._unread: dict[str, Property] = {}
        for each in properties:
            if each.name.startswith(PREFIX):
                self._store(each.name.removeprefix(PREFIX), each)
        top = self._unread.get("root.queues")
        if not (top and top.value.replace(",", "").strip()):
            raise BadInput(
                f"{diagnostics.source}: {PREFIX}root.queues: missing or empty; give the "
                "capacity-scheduler.xml that lists the queues, or the fair scheduler's own file"
            )
        self.root = Draft("root", "root", top.place)
        self._queues = {"root": self.root}
        self._take(self.root, "capacity")  # Always the whole cluster.
        if (cap := self._maximum(self.root, CLUSTER) or CLUSTER) != CLUSTER:
            diagnostics.leave_out("maximum-capacity of root")
        self._add_children(self.root, cap)
        submit, administer = map(self._acls, ("acl_submit_applications", "acl_administer_queue"))
        admit(self.root, submit, administer, diagnostics)
        self._warn_of_unread()

    def _store(self, key: str, prop: Property) -> None:
        earlier = self._unread.get(key, prop)
        self._unread[key] = kept = earlier if earlier.is_final else prop
        if earlier.value.strip() != prop.value.strip():
            self._diagnostics.warn(
                "settings are repeated",
                prop.place,
                f"{quoted(key)} is set twice; {quoted(kept.value.strip())} counts, as in YARN",
            )

    def _take(self, queue: Draft, setting: str) -> Property | None:
        """Removes and returns a queue's property. As in Hadoop, an empty value counts as none."""
        prop = self._unread.pop(f"{queue.origin}.{setting}", None)
        return prop if prop and prop.value.strip() else None

    def _add_children(self, parent: Draft, cap: Amount) -> None:
        """Adds the queues beneath `parent`. `cap` is the parent's own or inherited maximum."""
        self._warn_of_behaviour(parent)
        if not (listing := self._take(parent, "queues")):
            return
        for name in dict.fromkeys(filter(None, map(str.strip, listing.value.split(",")))):
            queue = add_queue(parent, name, listing.place, self._diagnostics)
            self._queues[queue.origin] = queue
        divide(parent, {each: self._capacity(each) for each in parent.children}, self._diagnostics)
        for queue in parent.children:
            own = self._maximum(queue, cap)
            set_bounds(queue, queue.min, None if own == cap else own, self._diagnostics)
            self._add_children(queue, own or cap)

    def _capacity(self, queue: Draft) -> Resources:
        if prop := self._take(queue, "capacity"):
            queue.place = prop.place
            with self._diagnostics.at(prop.place):
                return parse_capacity(prop.value, self._diagnostics)
        self._diagnostics.warn(
            "queues have no capacity",
            queue.place,
            f"{quoted(queue.origin)} has no capacity, so its share is 0",
        )
        return Resources()

    def _maximum(self, queue: Draft, cap_above: Amount) -> Amount | None:
        prop = self._take(queue, "maximum-capacity")
        if not prop or re.fullmatch(r"-1(\.0*)?", text := prop.value.strip()):
            return None
        if re.fullmatch(rf"{NUMBER}\s*%?", text):
            text = text.removesuffix("%") + "%"
        elif not text.startswith("["):
            raise self._diagnostics.fault(
                prop.place,
                f"maximum-capacity {quoted(text)} won't do; write a percentage such as 80, -1 for "
                'none, or "[memory=4096,vcores=4]"',
            )
        return parse_bound(text, "maximum-capacity", prop.place, cap_above, self._diagnostics)

    def _warn_of_behaviour(self, queue: Draft) -> None:
        def is_set_to(setting: str, value: str) -> bool:
            prop = self._take(queue, setting)
            return prop is not None and prop.value.strip().lower() == value

        if is_set_to("state", "stopped"):
            self._diagnostics.warn(
                "queues are stopped",
                queue.place,
                f"{quoted(queue.origin)} is stopped in YARN, but its class takes new work",
            )
        if [setting for setting in _ON_DEMAND if is_set_to(setting, "true")]:
            warn_of_unlisted_children(queue, self._diagnostics)

    def _acls(self, setting: str) -> dict[Draft, Acl]:
        acls = {}
        for queue in self._queues.values():
            # In an ACL a space is a value: it admits nobody.
            if (prop := self._unread.pop(f"{queue.origin}.{setting}", None)) and prop.value:
                acls[queue] = parse_acl(prop.value, prop.place, self._diagnostics)
        return acls

    def _warn_of_unread(self) -> None:
        unlisted: dict[tuple[str, str], Property] = {}
        others = set()
        for key, prop in self._unread.items():
            path, _, setting = key.partition(".")
            if path != "root":
                self._diagnostics.leave_out(path)
                continue
            while (part := setting.partition("."))[1] and f"{path}.{part[0]}" in self._queues:
                path, setting = f"{path}.{part[0]}", part[2]
            name, _, rest = setting.partition(".")
            if _SHOWS_A_QUEUE.fullmatch(rest) and not _HOLDS_SETTINGS.search(name):
                unlisted.setdefault((path, name), prop)
            else:
                others.add((path, name, name if "-" in name else setting))
        for path, name, setting in others:
            if (path, name) not in unlisted:
                self._diagnostics.leave_out(setting)
        for (path, name), prop in unlisted.items():
            self._diagnostics.warn(
                "queues are in no list",
                prop.place,
                f"{quoted(f'{path}.{name}')} is left out, as in YARN, since "
                f"{quoted(f'{path}.queues')} doesn't list it",
            )
