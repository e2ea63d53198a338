"""Imports the queues of YARN's capacity scheduler, from XML, JSON or `name=value` lines."""

import math
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from rackbank.common.errors import BadInput, quoted
from rackbank.common.structured import XmlElement, load_documents, value_at
from rackbank.common.text import FilePosition
from rackbank.policy.classes import CpuAmount
from rackbank.policy.importing import draft, yarn
from rackbank.policy.importing.draft import NUMBER, DraftBuilder, DraftClass
from rackbank.policy.importing.yarn import ABSOLUTE, PERCENT, WEIGHT, WHOLE_CLUSTER, YarnResources

PREFIX = "yarn.scheduler.capacity."
PROPERTY_LINE = re.compile(rf"^[ \t]*+({re.escape(PREFIX)}[^=\n]*+)=(.*)", re.M)

_ON_DEMAND = "auto-create-child-queue.enabled", "auto-queue-creation-v2.enabled"
_SHOWS_A_QUEUE = re.compile(r"capacity|queues|accessible-node-labels|auto-[\w-]+\.enabled")
_HOLDS_SETTINGS = re.compile(r"-template$|^accessible-node-labels$")

_Capacities = dict[DraftClass, YarnResources]
_SLACK_PERCENT = 0.05
"""How far YARN lets the sum of siblings' percentages be from 100."""


class _Property(NamedTuple):
    """One name and value of a Hadoop configuration."""

    name: str
    value: str
    """With its spaces, which are significant in an ACL."""
    where: FilePosition
    is_final: bool = False
    """Whether the property is marked final, so that a later one can't override it."""


def read_xml(configuration: XmlElement, builder: DraftBuilder) -> DraftClass:
    return _CapacityReader(_xml_properties(configuration, builder), builder).root


def read_json(text: str, builder: DraftBuilder) -> DraftClass:
    return _CapacityReader(_json_properties(text, builder), builder).root


def read_lines(text: str, builder: DraftBuilder) -> DraftClass:
    matches = enumerate(map(PROPERTY_LINE.match, text.split("\n")), 1)
    properties = (_Property(m[1].strip(), m[2], line) for line, m in matches if m)
    return _CapacityReader(properties, builder).root


def _xml_properties(configuration: XmlElement, builder: DraftBuilder) -> Iterator[_Property]:
    for element in configuration.walk():
        if element.has_tag("property"):
            fields = element.attributes | {each.tag.lower(): each.text for each in element.children}
            line = next((c.line for c in element.children if c.has_tag("value")), element.line)
            is_final = fields.get("final", "").strip().lower() == "true"
            yield _Property(fields.get("name", "").strip(), fields.get("value", ""), line, is_final)
        elif element.tag.rpartition(":")[2] == "include":
            message = f"the included file {quoted(element.attributes.get('href', ''))} is not read"
            remedy = "paste its properties in, if they are about queues"
            builder.warn("files are included", element.line, f"{message}; {remedy}")


def _json_properties(text: str, builder: DraftBuilder) -> Iterator[_Property]:
    """Finds properties at any depth: as the resource manager lists them, or as an object's keys."""
    pending = load_documents(text, builder, is_json=True)[::-1]
    while pending:
        item = pending.pop()
        if isinstance(item, list):
            pending += reversed(item)
        elif item and isinstance(item, dict):
            pending += reversed(item.values())
            named = value_at(item, "name") or value_at(item, "key")
            values = [value for key, value in item.items() if key.lower() == "value"]
            for key, value in [*item.items(), *((named, each) for each in values)]:
                if isinstance(key, str) and (name := key.strip()).startswith(PREFIX):
                    where = quoted(name.removeprefix(PREFIX))
                    if isinstance(value, list | dict):
                        raise builder.error(where, "the value is not text; write it in quotes")
                    yield _Property(name, "" if value is None else str(value), where)


class _CapacityReader:
    """Builds the tree of classes from the capacity scheduler's properties.

    The tree comes only from the `queues` lists, since many other keys look like a queue's and are
    not. Each property is removed as it is used, and those left over get warnings.
    """

    def __init__(self, properties: Iterable[_Property], builder: DraftBuilder) -> None:
        self._builder = builder
        self._unread: dict[str, _Property] = {}
        for each in properties:
            if each.name.startswith(PREFIX):
                self._store(each.name.removeprefix(PREFIX), each)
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
        self._add_children(self.root, cap)
        submit, administer = map(self._acls, ("acl_submit_applications", "acl_administer_queue"))
        yarn.apply_acls(self.root, submit, administer, builder)
        self._warn_of_unread()

    def _store(self, key: str, prop: _Property) -> None:
        earlier = self._unread.get(key, prop)
        self._unread[key] = kept = earlier if earlier.is_final else prop
        if earlier.value.strip() != prop.value.strip():
            message = f"{quoted(key)} is set twice; {quoted(kept.value.strip())} counts, as in YARN"
            self._builder.warn("settings are repeated", prop.where, message)

    def _take(self, queue: DraftClass, setting: str) -> _Property | None:
        """Removes and returns a queue's property. As in Hadoop, an empty value counts as none."""
        prop = self._unread.pop(f"{queue.origin}.{setting}", None)
        return prop if prop and prop.value.strip() else None

    def _add_children(self, parent: DraftClass, cap: CpuAmount) -> None:
        """Adds the queues beneath `parent`. `cap` is the parent's own or inherited maximum."""
        self._warn_of_behaviour(parent)
        if not (listing := self._take(parent, "queues")):
            return
        for name in dict.fromkeys(filter(None, map(str.strip, listing.value.split(",")))):
            queue = yarn.add_queue(parent, name, listing.where, self._builder)
            self._queues[queue.origin] = queue
        _set_shares(parent, {each: self._capacity(each) for each in parent.children}, self._builder)
        for queue in parent.children:
            own = self._maximum(queue, cap)
            draft.set_bounds(queue, queue.min, None if own == cap else own, self._builder)
            self._add_children(queue, own or cap)

    def _capacity(self, queue: DraftClass) -> YarnResources:
        if prop := self._take(queue, "capacity"):
            queue.where = prop.where
            with self._builder.at(prop.where):
                return _parse_capacity(prop.value, self._builder)
        message = f"{quoted(queue.origin)} has no capacity, so its share is 0"
        self._builder.warn("queues have no capacity", queue.where, message)
        return YarnResources()

    def _maximum(self, queue: DraftClass, cap_above: CpuAmount) -> CpuAmount | None:
        prop = self._take(queue, "maximum-capacity")
        if not prop or re.fullmatch(r"-1(\.0*)?", text := prop.value.strip()):
            return None
        if re.fullmatch(rf"{NUMBER}\s*%?", text):
            text = text.removesuffix("%") + "%"
        elif not text.startswith("["):
            remedy = 'write a percentage such as 80, -1 for none, or "[memory=4096,vcores=4]"'
            message = f"maximum-capacity {quoted(text)} won't do; {remedy}"
            raise self._builder.error(prop.where, message)
        return yarn.parse_bound(text, "maximum-capacity", prop.where, cap_above, self._builder)

    def _warn_of_behaviour(self, queue: DraftClass) -> None:
        def is_set_to(setting: str, value: str) -> bool:
            prop = self._take(queue, setting)
            return prop is not None and prop.value.strip().lower() == value

        if is_set_to("state", "stopped"):
            message = f"{quoted(queue.origin)} is stopped in YARN, but its class takes new work"
            self._builder.warn("queues are stopped", queue.where, message)
        if [setting for setting in _ON_DEMAND if is_set_to(setting, "true")]:
            yarn.warn_of_unlisted_children(queue, self._builder)

    def _acls(self, setting: str) -> dict[DraftClass, yarn.QueueAcl]:
        acls = {}
        for queue in self._queues.values():
            # In an ACL a space is a value: it admits nobody.
            if (prop := self._unread.pop(f"{queue.origin}.{setting}", None)) and prop.value:
                acls[queue] = yarn.parse_acl(prop.value, prop.where, self._builder)
        return acls

    def _warn_of_unread(self) -> None:
        unlisted: dict[tuple[str, str], _Property] = {}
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


def _parse_capacity(text: str, builder: DraftBuilder) -> YarnResources:
    if (text := text.strip()).startswith("["):
        return yarn.parse_resources(text, "capacity", builder)
    if plain := re.fullmatch(rf"({NUMBER})\s*([%w]?)", text.lower()):
        quantity = yarn.YarnQuantity(draft.parse_number(plain[1], "capacity"), plain[2] or PERCENT)
        if quantity.unit == WEIGHT or quantity.value <= 100:
            return YarnResources(quantity, quantity)
    remedy = 'write a percentage from 0 to 100, a weight such as 2w, or "[memory=4096,vcores=4]"'
    raise BadInput(f"capacity {quoted(text)} won't do; {remedy}")


def _set_shares(parent: DraftClass, capacities: _Capacities, builder: DraftBuilder) -> None:
    """Turns sibling queues' capacities into shares, and absolute capacities into a `min` too.

    Where kinds are mixed, YARN serves absolute amounts first, takes percentages of what is left,
    and divides the rest by weight. A class with a `min` and no share is served first likewise.
    """

    def warn(kind: str, text: str) -> None:
        builder.warn(kind, parent.children[0].where, f"in {quoted(parent.origin)}, {text}")

    # By default YARN counts only memory, so a file may give nothing else.
    with_memory = [each for each in capacities.values() if each.memory and each.memory.value]
    if by_memory := not all(each.cpu and each.cpu.value for each in with_memory):
        warn("shares follow memory", "shares follow memory, since not every queue states vcores")
    by_unit: dict[str, dict[DraftClass, float]] = {ABSOLUTE: {}, PERCENT: {}, WEIGHT: {}}
    for queue, (cpu, memory) in capacities.items():
        quantity = (memory or cpu) if by_memory else cpu
        queue.share = 0.0
        if quantity and quantity.value:
            by_unit[quantity.unit][queue] = quantity.value
        if cpu and cpu.unit == ABSOLUTE:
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
        effect = "absolute capacities get a share of 0 and a min of their vcores, if they state any"
        warn("capacities are of mixed kinds", effect)
