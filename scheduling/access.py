"""Access control: which users may run work, and in which classes.

The member that takes a request, the root and the node all check, each against its own copy of the
policy.
"""

from rackbank.common.errors import BadInput, Failure
from rackbank.policy.access import lists_user, require_access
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

    def check(self, user: User, service_class: str) -> None:
        """Raises an error unless the user may run work in the class."""
        policy = self._member.policy
        if not self.jobs_enabled:
            raise Failure(JOBS_ARE_OFF)
        policy.require_leaf(service_class)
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
            require_access(policy, service_class, user.owner, any_instance=self.is_operator(user))

    def denial(self, user: User, service_class: str) -> str:
        """The reason why `check` would fail, or "" if it would pass."""
        try:
            self.check(user, service_class)
        except (BadInput, Failure) as error:
            return str(error)
        return ""
