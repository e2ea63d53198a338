"""Imports the queues of YARN's capacity scheduler."""

import math
import re
import statistics
from collections.abc import Iterable

from rackbank.common.errors import BadInput, listed, quoted
from rackbank.policy.classes import CpuAmount
from rackbank.policy.importing import draft, hadoop_properties, yarn
from rackbank.policy.importing.draft import NUMBER, DraftBuilder, DraftClass
from rackbank.policy.importing.hadoop_properties import ACLS_ENABLED, PREFIX, HadoopProperty
from rackbank.policy.importing.yarn import ABSOLUTE, PERCENT, WEIGHT, WHOLE_CLUSTER, YarnResources
from rackbank.policy.templates import LEVELS_MAX

_LABELS = "accessible-node-labels"
_LABEL_CAPACITY = re.compile(rf"(.*)\.{_LABELS}\.([^.]++)\.(?:maximum-)?capacity")
_ON_DEMAND = "auto-create-child-queue.enabled", "auto-queue-creation-v2.enabled"
_SHOWS_A_QUEUE = re.compile(r"capacity|queues|accessible-node-labels|auto-[\w-]+\.enabled")
_HOLDS_SETTINGS = re.compile(r"-template$|^accessible-node-labels$")

_Capacities = dict[DraftClass, YarnResources]
_SLACK_PERCENT = 0.05
"""How far YARN lets the sum of siblings' percentages be from 100."""


def read_queues(properties: Iterable[HadoopProperty], builder: DraftBuilder) -> DraftClass:
    return _CapacityReader(hadoop_properties.by_name(properties, builder), builder).root


class _CapacityReader:
    """Builds the tree of classes from the capacity scheduler's properties.

    The tree comes only from the `queues` lists, since many other keys look like a queue's and are
    not. Each property is removed as it is used, and those left over get warnings.
    """

    def __init__(self, properties: dict[str, HadoopProperty], builder: DraftBuilder) -> None:
        self._builder = builder
        self._unread: dict[str, HadoopProperty] = {}
        for name, each in properties.items():
            if name.startswith(PREFIX):
                self._unread[name.removeprefix(PREFIX)] = each
            elif name != ACLS_ENABLED:
                message = f"{quoted(name)} is no setting of the capacity scheduler"
                builder.warn("properties are not the scheduler's", each.where, message)
        calculator = self._unread.pop("resource-calculator", None)
        self._counts_vcores = bool(calculator and "dominant" in calculator.value.lower())
        """YARN's default calculator compares memory alone."""
        self._labels = self._labels_in_use()
        self._stopped: list[DraftClass] = []
        self._only_labelled: set[DraftClass] = set()
        """The queues that have no part of the unlabelled nodes."""
        top = self._unread.get("root.queues")
        if not (top and top.value.replace(",", "").strip()):
            raise BadInput(
                f"{builder.source}: {PREFIX}root.queues: missing or empty; give the "
                "capacity-scheduler.xml that lists the queues, or the fair scheduler's own file"
            )
        self.root = DraftClass("root", "root", top.where)
        self._queues = {"root": self.root}
        self._take(self.root, "capacity")  # Always the whole cluster.
        if (cap := self._maximum(self.root, WHOLE_CLUSTER) or WHOLE_CLUSTER) != WHOLE_CLUSTER:
            builder.note_unsupported("maximum-capacity of root")
        self._add_children(self.root, cap, {"*"})
        submit, administer = map(self._acls, ("acl_submit_applications", "acl_administer_queue"))
        if (switch := properties.get(ACLS_ENABLED)) and switch.value.strip().lower() == "false":
            builder.warn("", switch.where, f"every class is open, since {ACLS_ENABLED} is false")
            submit, administer = {}, {}
        yarn.apply_acls(self.root, submit, administer, builder)
        while self._stopped:
            self._stopped += (queue := self._stopped.pop()).children
            if not queue.children:
                queue.users, queue.groups, queue.own_users = [], None, {}
        self._warn_of_unread()

    def _labels_in_use(self) -> dict[str, dict[str, None]]:
        """By a queue's path, the node labels of which it or a queue beneath it has a part."""
        labels: dict[str, dict[str, None]] = {}
        for key, prop in self._unread.items():
            if (found := _LABEL_CAPACITY.fullmatch(key)) and re.search("[1-9]", prop.value):
                parts = found[1].split(".")[: LEVELS_MAX + 2]
                for depth in range(2, len(parts) + 1):
                    labels.setdefault(".".join(parts[:depth]), {})[found[2]] = None
        return labels

    def _take(self, queue: DraftClass, setting: str) -> HadoopProperty | None:
        """Removes and returns a queue's property. As in Hadoop, an empty value counts as none."""
        prop = self._unread.pop(f"{queue.origin}.{setting}", None)
        return prop if prop and prop.value.strip() else None

    def _add_children(self, parent: DraftClass, cap: CpuAmount, accessible: set[str]) -> None:
        """Adds the queues beneath `parent`, given its own or inherited maximum and node labels."""
        self._warn_of_behaviour(parent)
        if not (listing := self._take(parent, "queues")):
            return
        for name in dict.fromkeys(filter(None, map(str.strip, listing.value.split(",")))):
            queue = yarn.add_queue(parent, name, listing.where, self._builder)
            self._queues[queue.origin] = queue
        access = {each: self._accessible(each, accessible) for each in parent.children}
        labels = {
            each: [n for n in self._labels.get(each.origin, ()) if {n, "*"} & access[each]]
            for each in parent.children
        }
        capacities = {each: self._capacity(each, labels[each]) for each in parent.children}
        _set_shares(parent, capacities, self._builder, counts_vcores=self._counts_vcores)
        if parent in self._only_labelled and any(labels.values()):
            for queue in parent.children:  # Their plain capacities are parts of nothing.
                queue.share, queue.min = 0.0, None
        self._share_labelled_nodes(labels)
        for queue in parent.children:
            keys = ["", *(f"{_LABELS}.{label}." for label in labels[queue])]
            own = _overall([self._maximum(queue, cap, key) for key in keys])
            if own and own.value and own != cap and not self._counts_vcores:
                cause = "YARN's default resource-calculator limits only its memory"
                message = f"the max on the CPU of {quoted(queue.origin)} is new: {cause}"
                self._builder.warn("maxima on CPU are new", queue.where, message)
            draft.set_bounds(queue, queue.min, None if own == cap else own, self._builder)
            self._add_children(queue, own or cap, access[queue])

    def _accessible(self, queue: DraftClass, inherited: set[str]) -> set[str]:
        prop = self._unread.get(f"{queue.origin}.{_LABELS}")
        return {*map(str.strip, prop.value.split(","))} if prop and prop.value else inherited

    def _capacity(self, queue: DraftClass, labels: list[str]) -> YarnResources:
        if prop := self._take(queue, "capacity"):
            queue.where = prop.where
            return self._parse_capacity(prop)
        if not labels:
            message = f"{quoted(queue.origin)} has no capacity, so its share is 0"
            self._builder.warn("queues have no capacity", queue.where, message)
        return YarnResources()

    def _parse_capacity(self, prop: HadoopProperty) -> YarnResources:
        with self._builder.at(prop.where):
            if (text := prop.value.strip()).startswith("["):
                notes = self._counts_vcores
                return yarn.parse_resources(text, "capacity", self._builder, notes_memory=notes)
            return _parse_plain_capacity(text)

    def _share_labelled_nodes(self, labels: dict[DraftClass, list[str]]) -> None:
        """Gives a share to each sibling that lives on labelled nodes alone.

        The file doesn't say how many nodes have a label, so each label counts as much as the rest.
        """
        whole = math.fsum(queue.share for queue in labels) or 100.0
        amounts: dict[str, dict[DraftClass, float]] = {}
        for queue, label in ((each, name) for each in labels for name in labels[each]):
            prop = self._take(queue, f"{_LABELS}.{label}.capacity")
            cpu, memory = self._parse_capacity(prop) if prop else YarnResources()
            quantity = (cpu or memory) if self._counts_vcores else (memory or cpu)
            amounts.setdefault(label, {})[queue] = quantity.value if quantity else 0.0
        totals = {label: math.fsum(each.values()) for label, each in amounts.items()}
        for queue in filter(labels.get, labels):
            effect = "its share is that of the unlabelled nodes"
            if not (queue.share or queue.min):
                parts = (amounts[n][queue] / totals[n] if totals[n] else 1.0 for n in labels[queue])
                queue.share = whole * math.fsum(parts)
                self._only_labelled.add(queue)
                effect = f"it gets a share of {queue.share:g}, as if each partition were as large"
                effect += " as the unlabelled one"
            names = listed([*map(quoted, labels[queue])])
            cause = f"{quoted(queue.origin)} has a part of the nodes labelled {names}"
            message = f"{cause}, and a class isn't tied to a partition; {effect}"
            self._builder.warn("queues use node labels", queue.where, message)

    def _maximum(self, queue: DraftClass, above: CpuAmount, prefix: str = "") -> CpuAmount | None:
        """A queue's maximum on the unlabelled nodes, or with a `prefix` on those of one label."""
        prop = self._take(queue, f"{prefix}maximum-capacity")
        if not prop or re.fullmatch(r"-1(\.0*)?", text := prop.value.strip()):
            return None
        if re.fullmatch(rf"{NUMBER}\s*%?", text):
            text = text.removesuffix("%") + "%"
        elif not text.startswith("["):
            remedy = 'write a percentage such as 80, -1 for none, or "[memory=4096,vcores=4]"'
            message = f"maximum-capacity {quoted(text)} won't do; {remedy}"
            raise self._builder.error(prop.where, message)
        if text.startswith("[") and not self._counts_vcores:
            memory = self._parse_capacity(prop).memory
            if not memory or (memory.value and memory.unit != PERCENT):
                cause = "YARN's default resource-calculator ignores vcores"
                message = f"{quoted(queue.origin)} gets no max from {quoted(text)}, since {cause}"
                self._builder.warn("maxima count only memory", prop.where, message)
                return None
            text = f"{memory.value}%"
        return yarn.parse_bound(text, "maximum-capacity", prop.where, above, self._builder)

    def _warn_of_behaviour(self, queue: DraftClass) -> None:
        def value_of(setting: str) -> str:
            return prop.value.strip().lower() if (prop := self._take(queue, setting)) else ""

        if (state := value_of("state")) in ("stopped", "draining"):
            self._stopped.append(queue)
            message = f"{quoted(queue.origin)} is {state} in YARN, so it admits nobody but root"
            self._builder.warn("queues are stopped", queue.where, message)
        if "true" in [*map(value_of, _ON_DEMAND)]:
            yarn.warn_of_unlisted_children(queue, self._builder)

    def _acls(self, setting: str) -> dict[DraftClass, yarn.QueueAcl]:
        acls = {}
        for queue in self._queues.values():
            # In an ACL a space is a value: it admits nobody.
            if (prop := self._unread.pop(f"{queue.origin}.{setting}", None)) and prop.value:
                if "${" in prop.value:
                    problem = f"{quoted(prop.value)} has a variable that this file doesn't set"
                    raise self._builder.error(prop.where, f"{problem}; write its value there")
                acls[queue] = yarn.parse_acl(prop.value, prop.where, self._builder)
        return acls

    def _warn_of_unread(self) -> None:
        unlisted: dict[tuple[str, str], HadoopProperty] = {}
        others = set()
        for key, prop in self._unread.items():
            path, _, setting = key.partition(".")
            if path != "root":
                self._builder.note_unsupported(path)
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
                self._builder.note_unsupported(setting)
        for (path, name), prop in unlisted.items():
            queue, listing = quoted(f"{path}.{name}"), quoted(f"{path}.queues")
            message = f"{queue} is left out, as in YARN, since {listing} doesn't list it"
            self._builder.warn("queues are in no list", prop.where, message)


def _overall(maxima: list[CpuAmount | None]) -> CpuAmount | None:
    """The least that can be said of a queue's maximum, given its maximum in each partition."""
    stated = [each for each in maxima if each is not None]
    binding = [each for each in stated if each.value] or stated[:1]
    if len(stated) < len(maxima) or len({each.relative for each in binding}) > 1:
        return None
    values, is_relative = [each.value for each in binding], binding[0].relative
    return CpuAmount(max(values) if is_relative else math.fsum(values), is_relative)


def _parse_plain_capacity(text: str) -> YarnResources:
    if plain := re.fullmatch(rf"({NUMBER})\s*([%w]?)", text.lower()):
        quantity = yarn.YarnQuantity(draft.parse_number(plain[1], "capacity"), plain[2] or PERCENT)
        if quantity.unit == WEIGHT or quantity.value <= 100:
            return YarnResources(quantity, quantity)
    remedy = 'write a percentage from 0 to 100, a weight such as 2w, or "[memory=4096,vcores=4]"'
    raise BadInput(f"capacity {quoted(text)} won't do; {remedy}")


def _set_shares(
    parent: DraftClass, capacities: _Capacities, builder: DraftBuilder, *, counts_vcores: bool
) -> None:
    """Turns sibling queues' capacities into shares, and absolute vcores that count into a `min`.

    Where kinds are mixed, YARN serves absolute amounts first, takes percentages of what is left,
    and divides the rest by weight. A class with a `min` and no share is served first likewise.
    """

    def warn(kind: str, text: str) -> None:
        builder.warn(kind, parent.children[0].where, f"in {quoted(parent.origin)}, {text}")

    with_memory = [each for each in capacities.values() if each.memory and each.memory.value]
    by_memory = not all(each.cpu and each.cpu.value for each in with_memory)
    if not counts_vcores:
        by_memory = bool(with_memory)
        if any(each.cpu != each.memory and each.cpu for each in capacities.values()):
            effect = (
                "shares follow memory, and vcores set no min" if by_memory else "there is no min"
            )
            warn(
                "vcores are ignored", f"{effect}: YARN's default resource-calculator ignores vcores"
            )
    elif by_memory:
        warn("shares follow memory", "shares follow memory, since not every queue states vcores")
    by_unit: dict[str, dict[DraftClass, float]] = {ABSOLUTE: {}, PERCENT: {}, WEIGHT: {}}
    for queue, (cpu, memory) in capacities.items():
        quantity = (memory or (cpu if counts_vcores else None)) if by_memory else cpu
        queue.share = 0.0
        if quantity and quantity.value:
            by_unit[quantity.unit][queue] = quantity.value
        if counts_vcores and cpu and cpu.unit == ABSOLUTE:
            queue.min = CpuAmount(cpu.value)
    absolute, percent, weight = by_unit.values()
    total = math.fsum(percent.values())
    if percent and weight:
        rest, weights = max(0.0, 100 - total), math.fsum(weight.values())
        weight = {queue: value / weights * rest for queue, value in weight.items()}
    for queue, share in (percent | weight or absolute).items():
        queue.share = share
    if percent and (total - 100 if weight else abs(total - 100)) > _SLACK_PERCENT:
        warn("totals are not 100%", f"capacities add up to {total:g}%, and are scaled to 100%")
    if weight and not any(weight.values()):
        warn("weights get nothing", "percentages leave nothing for the queues that have weights")
    if absolute and (percent or weight):
        # Memory can't be set against a percentage without the cluster's size.
        unserved = {queue: amount for queue, amount in absolute.items() if not queue.min}
        mean = statistics.fmean((percent | weight).values())
        for queue, amount in unserved.items():
            queue.share = mean * len(unserved) * amount / math.fsum(unserved.values())
        effect = "absolute capacities get a share of 0 and a min of their vcores"
        if unserved:
            names = listed([quoted(queue.name) for queue in unserved])
            effect = f"the shares of {names} are guesses, as the cluster's memory is unknown"
        warn("capacities are of mixed kinds", effect)
