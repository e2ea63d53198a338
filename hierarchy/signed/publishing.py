"""Publishing."""

from rackbank.common.rpc import Coroutine
from rackbank.hierarchy.chronicle import Chronicle
from rackbank.hierarchy.errands import Call
from rackbank.hierarchy.queries.walk import walk
from rackbank.hierarchy.signed.describing import signing_of
from rackbank.hierarchy.signed.shelf import Shelf, read_content
from rackbank.hierarchy.signed.spreading import Spreader
from rackbank.hierarchy.tree.lineage import TreeView
from rackbank.hierarchy.tree.position import Position
from rackbank.hierarchy.wire.local import Publish, Result, VetEverywhere
from rackbank.hierarchy.wire.messages import Card
from rackbank.hierarchy.wire.requests import Done, Keep, Overtaken, Problem, Vet
from rackbank.topology.text.inputs import BadInput, listed

COPIES = 3
"""`apply` succeeds once this many members have the document on disk."""
CANDIDATES_MAX = 12
ASKED_PER_RELEASE = 3


class DocumentPublisher:
    """Puts in force the document that an operator hands to this member."""

    def __init__(
        self,
        view: TreeView,
        documents: Shelf,
        event_log: Chronicle,
        membership: Position,
        sync: Spreader,
    ) -> None:
        self._view, self._documents, self._event_log = view, documents, event_log
        self._membership, self._sync = membership, sync

    def publish(self, request: Publish) -> Coroutine[Result | Problem]:
        document, kind = request.document, request.document.kind
        try:
            event = signing_of(document, self._documents)
        except BadInput as error:
            return Problem(str(error))
        if self._membership.search:
            return Problem("this member is still looking for the tree; try again in a few seconds")
        alive = (yield from walk(self._view)).alive()
        if refusal := (yield from self._validate_on_each_release(alive, Vet(kind, document.text))):
            return refusal
        root = self._membership.manager_of(0) or self._view.settings.address
        replies = [(yield Call(root, Keep(document, first=True)))]
        if replies == [Overtaken()]:
            yield from self._sync.fetch(root)
            return Problem(f"someone else has just changed the {kind}; look, and try again")
        candidates = [address for address in self._copy_candidates(alive) if address != root]
        while candidates and (wanted := COPIES - replies.count(Done())):
            batch, candidates = candidates[:wanted], candidates[wanted:]
            replies += yield [Call(address, Keep(document)) for address in batch]
        if document in self._documents and self._event_log.is_recording:
            self._event_log.add([event])
        faults = [each.text for each in replies if isinstance(each, Problem)]
        if copies := replies.count(Done()):
            return Result({"version": document.version, "copies": copies, "faults": faults})
        reason = faults[0] if faults else "try again"
        return Problem(f"no member has the {kind} on disk, so it may not last: {reason}")

    def validate_policy(self, request: VetEverywhere) -> Coroutine[Result | Problem]:
        alive = (yield from walk(self._view)).alive()
        refusal = yield from self._validate_on_each_release(alive, Vet("policy", request.text))
        return refusal or Result({})

    def validate(self, request: Vet) -> Done | Problem:
        """Whether this release can read a text. All releases read the operator's keys alike."""
        try:
            if request.kind != "operator":
                cluster_id = self._documents.authority.cluster_id
                read_content(cluster_id, request.kind, request.text, f"the {request.kind}")
        except BadInput as error:
            return Problem(str(error))
        return Done()

    def _validate_on_each_release(
        self, alive: list[Card], request: Vet
    ) -> Coroutine[Problem | None]:
        own = self._view.member
        by_release = {own.release: [own]}
        for member in alive:
            if member != own:
                by_release.setdefault(member.release, []).append(member)
        for release, members in sorted(by_release.items()):
            # If none answers, they count as dead, since the operator must not be kept waiting.
            for member in members[:ASKED_PER_RELEASE]:
                reply = yield Call(member.address, request)
                if isinstance(reply, Problem) and reply.text:
                    return Problem(
                        f"release {release} can't read this ({reply.text.partition(';')[0]}); "
                        f"first upgrade {listed([each.name for each in members])}"
                    )
                if reply is not None:
                    break
        return None

    def _copy_candidates(self, alive: list[Card]) -> list[str]:
        """Whom to ask to store a copy: this member, then one in each other rack, then the rest."""
        own = self._view.member
        by_rack = {member.location: member.address for member in alive}
        by_rack.pop(own.location, None)
        known = [own.address, *by_rack.values(), *(member.address for member in alive)]
        known += [*self._membership.neighbours(), *self._view.peers]
        return list(dict.fromkeys(known))[:CANDIDATES_MAX]
