"""What the parts of one scheduler share: the member beneath it, the time, and its way out."""

import random
from collections.abc import Callable

from rackbank.banking.levels import clip
from rackbank.banking.policy.tree import Policy, admits_by_name
from rackbank.hierarchy.events import Log
from rackbank.hierarchy.member import Member
from rackbank.scheduling import JOBS_ARE_OFF
from rackbank.scheduling.events import Effect
from rackbank.scheduling.wire.leases import User
from rackbank.scheduling.wire.links import Message
from rackbank.topology.text.inputs import BadInput, Failure

INSTANT_S = 1e-6
"""A timer may seem this early, from rounding."""


class Context:
    def __init__(self, member: Member, rng: random.Random, dev_uid: int | None) -> None:
        """In a dev cluster, `dev_uid` may run jobs unless the policy turns them off."""
        self.member, self.rng, self._dev_uid = member, rng, dev_uid
        self.name, self.address = member.card.name, member.card.address
        self.beat_s = clip(2 * member.period_s, 0.5, 2.0)
        """How often things are repeated. Most timeouts are a few of these."""
        self.now = 0.0
        """It stands still while the member is paused, so that nobody is blamed for that."""
        self.wall_s = 0.0
        self.effects: list[Effect] = []
        self.outbox: dict[str, list[Message]] = {}
        self.deferred: dict[Callable[[], None], None] = {}

    @property
    def policy(self) -> Policy:
        return self.member.shelf.policy

    @property
    def is_enabled(self) -> bool:
        enabled = self.policy.jobs.enabled
        return self._dev_uid is not None if enabled is None else enabled

    def send(self, address: str, message: Message) -> None:
        self.outbox.setdefault(address, []).append(message)

    def tell_root(self, message: Message) -> None:
        if root := self.member.root:
            self.send(root, message)

    def soon(self, action: Callable[[], None]) -> None:
        """Once, after the present event, however often it is asked for meanwhile."""
        self.deferred[action] = None

    def log(self, event: str, *, warning: bool = False, **fields: object) -> None:
        self.effects.append(Log(event, fields, warning))

    def new_id(self, digits: int) -> str:
        return f"{self.rng.getrandbits(4 * digits):0{digits}x}"

    def is_operator(self, user: User) -> bool:
        return user.uid in (0, self._dev_uid)

    def require_rights(self, user: User, service_class: str) -> None:
        policy = self.policy
        if not self.is_enabled:
            raise Failure(JOBS_ARE_OFF)
        policy.require_leaf(service_class)
        names, groups = (str(user.uid), user.name), (*map(str, user.gids), *user.groups)
        if user.uid != self._dev_uid:
            if user.uid == 0 and not policy.jobs.root:
                raise Failure(
                    "tasks may not run as root; use another account, or ask the operator to set "
                    "root = true under [jobs]"
                )
            if user.uid and admits_by_name(policy.jobs, names, groups) is False:
                raise Failure(
                    "you may not run jobs; ask the operator to add you to the users or groups "
                    "under [jobs]"
                )
        if user.uid:
            policy.require_open(service_class, names, groups)

    def objection_to(self, user: User, service_class: str) -> str:
        try:
            self.require_rights(user, service_class)
        except (BadInput, Failure) as error:
            return str(error)
        return ""
