"""Access control: which users may run work, and in which classes.

The member that takes a request, the root and the node all check, each against its own copy of the
policy.
"""

from rackbank.common.errors import BadInput, Failure
from rackbank.policy.access import lists_user, own_class, present_class, require_access
from rackbank.scheduling import JOBS_ARE_OFF
from rackbank.scheduling.environment import MemberView
from rackbank.scheduling.leases.messages import User


class AccessControl:
    """Checks users against the policy's `[jobs]` table and its classes' users and groups."""

    def __init__(self, member: MemberView, dev_uid: int | None) -> None:
        """In a dev cluster, the user `dev_uid` may run jobs unless the policy turns them off."""
        self._member, self._dev_uid = member, dev_uid

    @property
    def jobs_enabled(self) -> bool:
        enabled = self._member.policy.jobs.enabled
        return self._dev_uid is not None if enabled is None else enabled

    def is_operator(self, user: User) -> bool:
        return user.uid in (0, self._dev_uid)

    def check(self, user: User, service_class: str) -> str:
        """The leaf that a user means by a class. Raises an error unless they may run work there."""
        policy = self._member.policy
        if not self.jobs_enabled:
            raise Failure(JOBS_ARE_OFF)
        policy.require_leaf(leaf := own_class(policy, service_class, user.owner))
        if user.uid != self._dev_uid:
            if user.uid == 0 and not policy.jobs.root:
                raise Failure(
                    "tasks may not run as root; use another account, or ask the operator to set "
                    "root = true under [jobs]"
                )
            if user.uid and lists_user(policy.jobs, user.owner) is False:
                raise Failure(
                    "you may not run jobs; ask the operator to add you to the users or groups "
                    "under [jobs]"
                )
        if user.uid:
            require_access(policy, leaf, user.owner, any_instance=self.is_operator(user))
        return leaf

    def denial(self, user: User, service_class: str) -> str:
        """Why work that was admitted to a class may not go on, or "" if it may."""
        try:
            self.check(user, present_class(self._member.policy, service_class, user.owner))
        except (BadInput, Failure) as error:
            return str(error)
        return ""
