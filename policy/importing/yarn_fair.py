"""Imports fair-scheduler.xml, the allocation file of YARN's fair scheduler."""

from rackbank.common.errors import quoted
from rackbank.common.structured import XmlElement
from rackbank.policy.classes import CpuAmount
from rackbank.policy.importing import yarn
from rackbank.policy.importing.draft import DraftBuilder, DraftClass, parse_number, set_bounds

_QUEUE_TAGS = "queue", "pool"
_QUEUE_SETTINGS = "weight", "minresources", "maxresources", "aclsubmitapps", "acladministerapps"
_FILE_SETTINGS = ("queuemaxresourcesdefault",)
_Settings = dict[str, XmlElement]


def read_xml(allocations: XmlElement, builder: DraftBuilder) -> DraftClass:
    return _FairReader(allocations, builder).root


class _FairReader:
    """Builds the tree of classes: first it collects each queue's settings, then it applies them."""

    def __init__(self, allocations: XmlElement, builder: DraftBuilder) -> None:
        self._allocations, self._builder = allocations, builder
        self.root = DraftClass("root", "root", allocations.line)
        self._queues = {"root": self.root}
        self._settings: dict[DraftClass, _Settings] = {self.root: {}}
        self._declared_parents: set[DraftClass] = set()
        defaults: _Settings = {}
        self._collect(allocations, self.root, defaults)
        if not self.root.children:
            message = 'there is no queue beneath root; add one, as in <queue name="default"/>'
            raise builder.error(allocations.line, message)
        default_max = self._bound(defaults.get("queuemaxresourcesdefault"))
        for queue in self._settings:
            self._apply(queue, default_max)
        submit, administer = map(self._acls, ("aclsubmitapps", "acladministerapps"))
        yarn.apply_acls(self.root, submit, administer, builder)

    def _collect(self, element: XmlElement, queue: DraftClass, settings: _Settings) -> None:
        is_top = element is self._allocations
        for child in element.children:
            if child.has_tag(*_QUEUE_TAGS):
                inner = self._queue_for(child, queue, is_top=is_top)
                self._collect(child, inner, self._settings[inner])
            elif child.has_tag(*(_FILE_SETTINGS if is_top else _QUEUE_SETTINGS)):
                earlier = settings.get(child.tag.lower(), child)
                if earlier.text.strip() != child.text.strip():
                    message = f"{quoted(queue.origin)} has {child.tag} twice; the last counts"
                    self._builder.warn("settings are repeated", child.line, message)
                settings[child.tag.lower()] = child
            else:
                self._builder.note_unsupported(child.tag)

    def _queue_for(self, element: XmlElement, parent: DraftClass, *, is_top: bool) -> DraftClass:
        name = element.attributes.get("name", "").strip()
        if is_top and name.lower() == "root":
            return self.root
        # Some files give a queue's whole path for its name.
        path = name.removeprefix(f"{parent.origin}.")
        for part in [name] if path == name else path.split("."):
            if not (queue := self._queues.get(f"{parent.origin}.{part}")) or "." in part:
                queue = yarn.add_queue(parent, part, element.line, self._builder)
                self._queues[queue.origin], self._settings[queue] = queue, {}
            parent = queue
        if element.attributes.get("type", "").strip().lower() == "parent":
            self._declared_parents.add(parent)
        return parent

    def _apply(self, queue: DraftClass, default_max: CpuAmount | None) -> None:
        settings = self._settings[queue]
        if weight := settings.get("weight"):
            with self._builder.at(weight.line):
                queue.share = parse_number(weight.text, weight.tag)
        low, high = (self._bound(settings.get(key)) for key in ("minresources", "maxresources"))
        if queue is not self.root:
            high = high if "maxresources" in settings else default_max
            set_bounds(queue, low, high, self._builder)
        elif high and high != yarn.WHOLE_CLUSTER:
            self._builder.note_unsupported("maxResources of root")
        if queue in self._declared_parents and not queue.children:
            yarn.warn_of_unlisted_children(queue, self._builder)

    def _bound(self, setting: XmlElement | None) -> CpuAmount | None:
        if setting is None:
            return None
        whole = yarn.WHOLE_CLUSTER
        return yarn.parse_bound(setting.text, setting.tag, setting.line, whole, self._builder)

    def _acls(self, key: str) -> dict[DraftClass, yarn.QueueAcl]:
        return {
            queue: yarn.parse_acl(settings[key].text, settings[key].line, self._builder)
            for queue, settings in self._settings.items()
            if key in settings
        }
