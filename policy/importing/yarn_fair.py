"""Imports fair-scheduler.xml, the allocation file of YARN's fair scheduler."""

from rackbank.common.errors import quoted
from rackbank.common.structured import XmlElement
from rackbank.policy.classes import CpuAmount
from rackbank.policy.importing.draft import DraftClass, ImportDiagnostics, parse_number, set_bounds
from rackbank.policy.importing.yarn import (
    WHOLE_CLUSTER,
    QueueAcl,
    add_queue,
    apply_acls,
    parse_acl,
    parse_bound,
    warn_of_unlisted_children,
)

_QUEUE_TAGS = "queue", "pool"
_QUEUE_SETTINGS = "weight", "minresources", "maxresources", "aclsubmitapps", "acladministerapps"
_FILE_SETTINGS = ("queuemaxresourcesdefault",)


def read_fair_scheduler(allocations: XmlElement, diagnostics: ImportDiagnostics) -> DraftClass:
    return _FairReader(allocations, diagnostics).root


class _FairReader:
    """Builds the tree of classes: first it collects each queue's settings, then it applies them."""

    def __init__(self, allocations: XmlElement, diagnostics: ImportDiagnostics) -> None:
        self._diagnostics = diagnostics
        self.root = DraftClass("root", "root", allocations.line)
        self._queues = {"root": self.root}
        self._settings: dict[DraftClass, dict[str, XmlElement]] = {self.root: {}}
        self._declared_parents: set[DraftClass] = set()
        defaults: dict[str, XmlElement] = {}
        self._collect(allocations, self.root, defaults, _FILE_SETTINGS)
        if not self.root.children:
            raise diagnostics.error(
                allocations.line,
                'there is no queue beneath root; add one, as in <queue name="default"/>',
            )
        default_max = self._bound(defaults.get("queuemaxresourcesdefault"))
        for queue in self._settings:
            self._apply(queue, default_max)
        apply_acls(
            self.root, self._acls("aclsubmitapps"), self._acls("acladministerapps"), diagnostics
        )

    def _collect(
        self,
        element: XmlElement,
        queue: DraftClass,
        settings: dict[str, XmlElement],
        known: tuple[str, ...],
    ) -> None:
        for child in element.children:
            if child.has_tag(*_QUEUE_TAGS):
                inner = self._queue_for(child, queue, is_outermost=known is _FILE_SETTINGS)
                self._collect(child, inner, self._settings[inner], _QUEUE_SETTINGS)
            elif child.has_tag(*known):
                earlier = settings.get(child.tag.lower(), child)
                if earlier.text.strip() != child.text.strip():
                    self._diagnostics.warn(
                        "settings are repeated",
                        child.line,
                        f"{quoted(queue.origin)} has {child.tag} twice; the last counts",
                    )
                settings[child.tag.lower()] = child
            else:
                self._diagnostics.note_unsupported(child.tag)

    def _queue_for(
        self, element: XmlElement, parent: DraftClass, *, is_outermost: bool
    ) -> DraftClass:
        name = element.attributes.get("name", "").strip()
        if is_outermost and name.lower() == "root":
            return self.root
        # Some files give a queue's whole path for its name.
        path = name.removeprefix(f"{parent.origin}.")
        for part in [name] if path == name else path.split("."):
            if not (queue := self._queues.get(f"{parent.origin}.{part}")) or "." in part:
                queue = add_queue(parent, part, element.line, self._diagnostics)
                self._queues[queue.origin], self._settings[queue] = queue, {}
            parent = queue
        if element.attributes.get("type", "").strip().lower() == "parent":
            self._declared_parents.add(parent)
        return parent

    def _apply(self, queue: DraftClass, default_max: CpuAmount | None) -> None:
        settings = self._settings[queue]
        if weight := settings.get("weight"):
            with self._diagnostics.at(weight.line):
                queue.share = parse_number(weight.text, weight.tag)
        low, high = (self._bound(settings.get(key)) for key in ("minresources", "maxresources"))
        if queue is not self.root:
            set_bounds(
                queue, low, high if "maxresources" in settings else default_max, self._diagnostics
            )
        elif high and high != WHOLE_CLUSTER:
            self._diagnostics.note_unsupported("maxResources of root")
        if queue in self._declared_parents and not queue.children:
            warn_of_unlisted_children(queue, self._diagnostics)

    def _bound(self, setting: XmlElement | None) -> CpuAmount | None:
        if setting is None:
            return None
        return parse_bound(
            setting.text, setting.tag, setting.line, WHOLE_CLUSTER, self._diagnostics
        )

    def _acls(self, key: str) -> dict[DraftClass, QueueAcl]:
        return {
            queue: parse_acl(settings[key].text, settings[key].line, self._diagnostics)
            for queue, settings in self._settings.items()
            if key in settings
        }
