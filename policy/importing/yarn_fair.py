"""Imports fair-scheduler.xml, the allocation file of YARN's fair scheduler."""

from rackbank.common.errors import quoted
from rackbank.common.structured import XmlElement
from rackbank.policy.classes import CpuAmount
from rackbank.policy.importing import yarn
from rackbank.policy.importing.draft import DraftBuilder, DraftClass, parse_number, set_bounds

_QUEUE_TAGS = "queue", "pool"
_QUEUE_POLICY = "schedulingpolicy", "schedulingmode"
_DEFAULT_POLICY = "defaultqueueschedulingpolicy", "defaultqueueschedulingmode"
_QUEUE_SETTINGS = (
    *("weight", "minresources", "maxresources", "aclsubmitapps", "acladministerapps"),
    *_QUEUE_POLICY,
)
_FILE_SETTINGS = "queuemaxresourcesdefault", *_DEFAULT_POLICY
_DRF = "drf", "dominantresourcefairnesspolicy"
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
        self._defaults = defaults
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
        for attribute in element.attributes.keys() - {"name", "type"}:  # YARN ignores them too.
            self._builder.note_unsupported(f"the attribute {attribute}")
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
        if self._policy(queue).endswith(("fifo", "fifopolicy")):
            self._builder.note_unsupported("the scheduling policy fifo")
        if weight := settings.get("weight"):
            with self._builder.at(weight.line):
                queue.share = parse_number(weight.text, weight.tag)
        low, high = (self._bound(settings.get(key)) for key in ("minresources", "maxresources"))
        if low and low.value and queue is not self.root and not self._counts_vcores(queue):
            cause = "the vcores of minResources count only under the scheduling policy drf"
            message = f"{quoted(queue.origin)} gets no min, since {cause}"
            self._builder.warn("minima count only memory", settings["minresources"].line, message)
            low = None
        if queue is not self.root:
            high = high if "maxresources" in settings else default_max
            set_bounds(queue, low, high, self._builder)
        elif high and high != yarn.WHOLE_CLUSTER:
            self._builder.note_unsupported("maxResources of root")
        if queue in self._declared_parents and not queue.children:
            yarn.warn_of_unlisted_children(queue, self._builder)

    def _counts_vcores(self, queue: DraftClass) -> bool:
        """The parent's policy serves a queue's minimum, and the queue's own preempts for it."""
        parent = self._queues[queue.origin.rpartition(".")[0]]
        return any(self._policy(each).endswith(_DRF) for each in (queue, parent))

    def _policy(self, queue: DraftClass) -> str:
        """A queue's scheduling policy, which isn't inherited."""
        settings = self._settings[queue] | self._defaults
        stated = (settings[key] for key in (*_QUEUE_POLICY, *_DEFAULT_POLICY) if key in settings)
        return next((each.text.strip().lower() for each in stated), "fair")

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
