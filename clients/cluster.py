"""`Cluster`, the Python API for inspecting and operating a cluster, and two policy-file tools.

Every command loads this module. So a method that needs more than one request to the local agent
imports its implementation when it is called, and `status` and `exec` start without pydantic.

For the same reason, this package writes each request as a wire tag and keyword fields. The
requests' classes are in `hierarchy/wire/local.py` and `scheduling/local_requests.py`, where
`@serialized_as` shows any tag or key that differs from the Python name.
"""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rackbank.agents.folders import find_cluster
from rackbank.agents.network.local_client import ask, await_tree
from rackbank.common.aliases import Json, PathLike
from rackbank.common.errors import BadInput, quoted
from rackbank.common.text import read_text
from rackbank.topology.location import parse_domain_or_member

if TYPE_CHECKING:
    from rackbank.common.times import TimeLike

EVENTS_MAX = 4000


class Cluster:
    """A client of one cluster, which talks to any of the cluster's agents on this machine.

    `folder` is the cluster folder; by default it is found as the command line finds it. Every
    method blocks, and may raise `BadInput` or `Failure`. A method returns what the matching command
    prints with `--json`, and later releases may add keys.
    """

    def __init__(self, folder: PathLike | None = None) -> None:
        self.folder: Path = find_cluster(folder)

    def status(self) -> Json:
        """Returns the members, the managers and the policy's version."""
        return self._ask("GetStatus")

    def shares(self, of: str = "/") -> Json:
        """Returns each class's target, usage and demand over the last period, in CPUs.

        `of` is `/` for the whole cluster, a domain such as `/dc1/r7`, or a node.
        """
        return self._ask("GetShares", of=parse_domain_or_member(of))

    def breakdown(self, by: str, of: str = "/") -> Json:
        """Returns a domain's shares as `rows`, one for each rack or each node."""
        if by not in ("rack", "node"):
            raise BadInput(f"shares can't be broken down by {quoted(by)}; use rack or node")
        if not (of := parse_domain_or_member(of)).startswith("/"):
            raise BadInput(f"{quoted(of)} is one node; to break shares down, name a domain")
        return self._ask("GetBreakdown", by=by, of=of)

    def users(self, of: str = "/") -> Json:
        """Returns the `users` with processes, busiest first, with their memory and commands.

        `of` is as for `shares`. A command is None where /proc would hide it from the caller.
        """
        return self._ask("GetUsers", of=parse_domain_or_member(of))

    def explain(self, service_class: str) -> Json:
        """Returns the `limit` that holds a class back now, and a `text` on what would help."""
        name = service_class.strip()[:1000].encode(errors="replace").decode()
        return self._ask("Explain", service_class=name)

    def explain_own(self) -> Json:
        """Like `explain`, for the calling process's class, with who is using this node's CPUs.

        `name` is None if the caller is in no class, and can have no instance.
        """
        from rackbank.clients.own_explanation import explain_own

        return explain_own(self.folder)

    def explain_at(self, service_class: str, node: str | None, at: "TimeLike") -> Json:
        """Says who had a node's CPU in one minute of the last week, and how long a class waited.

        `at` is a time as it would be typed, a `datetime`, or Unix seconds. `node` may be None if
        the cluster has only one node.
        """
        from rackbank.clients.history.explanation import explain_at

        return explain_at(self.folder, service_class.strip(), node, at)

    def usage(
        self, since: "TimeLike" = "24h", until: "TimeLike" = "now", by: str = "class"
    ) -> Json:
        """Returns `rows` of CPU-hours by class, user, group, node or rack, and any `gaps`."""
        from rackbank.clients.history.usage import usage

        return usage(self.folder, since, until, by)

    def events(self, since: "TimeLike | None" = None, limit: int = 200) -> Json:
        """Returns the latest `events`, the oldest first. `since` is a time, as in `explain_at`."""
        from rackbank.common.times import to_datetime

        if not 1 <= limit <= EVENTS_MAX:
            raise BadInput(f"a limit of {limit} won't do; give one from 1 to {EVENTS_MAX:,}")
        if not isinstance(since, int | float | None):
            since = to_datetime(since, time.time()).timestamp()
        return self._ask("GetEvents", since=since or 0.0, limit=limit)

    def policy(self, version: int | str | None = None) -> Json:
        """Returns the policy in force, or an earlier version, with its author and signing time."""
        if version is None:
            document = self._ask("GetDocuments")["policy"]
        else:
            from rackbank.clients.policies import find_version

            document = find_version(self.history()["policies"], version)
        return {key: document[key] for key in ("version", "text", "author", "signed_at")}

    def history(self) -> Json:
        """Returns the `policies` that have been applied, the oldest first."""
        await_tree(self.folder)
        return self._ask("GetHistory")

    def plan(self, file: PathLike, replay: str | float | None = None) -> Json:
        """Returns what applying a policy file would change, and the usage predicted under it.

        With `replay`, the file is also tried on that much recorded demand: seconds, or text such as
        "7d". Planning needs no operator key.
        """
        from rackbank.clients.policies import PolicyChange
        from rackbank.clients.what_if import ReplayOptions

        options = None if replay is None else ReplayOptions.of(replay)
        return PolicyChange(self.folder, read_text(Path(file)), str(file)).plan(options)

    def export_history(
        self, since: "TimeLike" = "7d", until: "TimeLike" = "now", nodes: str | None = None
    ) -> Json:
        """Returns the recorded demand of a hostlist, or of all nodes, as a simulator `scenario`."""
        from rackbank.clients.what_if import export_history

        return export_history(self.folder, since, until, nodes)

    def apply(self, file: PathLike, check_version: int | str | None = None) -> Json:
        """Signs a policy file and puts it in force, unless it matches the policy in force.

        With `check_version`, the call fails unless that version is still in force.
        """
        from rackbank.clients.policies import PolicyChange

        return PolicyChange(self.folder, read_text(Path(file)), str(file)).apply(check_version)

    def set_keys(
        self,
        service_class: str,
        keys: Mapping[str, float | str | None],
        check_version: int | str | None = None,
        *,
        create: bool = False,
    ) -> Json:
        """Changes some keys of one class in the policy in force. A value of None removes a key."""
        from rackbank.clients.policies import set_keys

        return set_keys(self.folder, service_class, keys, check_version, create=create)

    def rollback(self, version: int | str, check_version: int | str | None = None) -> Json:
        """Applies an earlier policy again, as a new version. `version` is a number or an `id`."""
        from rackbank.clients.policies import PolicyChange

        earlier = self.policy(version)
        change = PolicyChange(self.folder, earlier["text"], f"policy version {earlier['version']}")
        return change.apply(check_version, resolve_conflicts=True)

    def mode(self) -> str:
        """Returns the default mode, which holds on every node that has no mode of its own."""
        return str(self.modes()["mode"])

    def modes(self) -> Json:
        """Returns the default `mode`, the exceptions in `nodes_by_mode`, and who is `drained`."""
        from rackbank.clients.modes import ModeEditor

        return ModeEditor(self.folder).describe()

    def set_mode(self, mode: str, nodes: str | None = None) -> Json:
        """Sets the mode of the nodes in a hostlist; or without one, of every node.

        `observe` only measures, `static` gives plain weights, and `banking` steers the weights.
        Setting the mode of every node removes all earlier exceptions.
        """
        from rackbank.clients.modes import ModeEditor, parse_mode

        wanted = parse_mode(mode)
        return ModeEditor.after_joining(self.folder).set_mode(wanted, nodes)

    def drain(self, *hostlists: str) -> Json:
        """Makes members refuse new work and hand over their seats and VMs. Other work stays."""
        from rackbank.clients.modes import ModeEditor

        return ModeEditor.after_joining(self.folder).drain(hostlists)

    def undrain(self, *hostlists: str) -> Json:
        """Lets drained members take work again."""
        from rackbank.clients.modes import ModeEditor

        return ModeEditor.after_joining(self.folder).undrain(hostlists)

    def adoption_plan(
        self, file: PathLike | None = None, nodes: str | None = None, under: str | None = None
    ) -> Json:
        """Lists the `units` running on this machine, each with the class that a policy gives it.

        The policy is `file`, or else the one in force. `nodes` is a hostlist to ask in place of
        this machine, or `*` for all nodes. `under` limits the search to one cgroup's subtree.
        """
        from rackbank.clients.adoption import adoption_plan

        return adoption_plan(self.folder, None if file is None else Path(file), nodes, under)

    def forget(self, *targets: str) -> Json:
        """Stops listing members that are dead or have left, and has their records copied again.

        A target is a hostlist, or a domain such as `/dc1/r7` for all such members in that domain.
        """
        from rackbank.clients.retiring import forget

        return forget(self.folder, targets, force=False)

    def force_forget(self, *targets: str) -> Json:
        """Like `forget`, even if the members have the last copy of a job or of a VM's record."""
        from rackbank.clients.retiring import forget

        return forget(self.folder, targets, force=True)

    def rotate_key(self, *, force: bool = False) -> Json:
        """Replaces the cluster key. Unless forced, the old key works while members are away."""
        from rackbank.agents.operator import ClusterKeyRotation

        return ClusterKeyRotation(self.folder).rotate(force=force)

    def retire_keys(self, *, force: bool = False) -> Json:
        """Ends a rotation, so that only the key in this cluster folder works."""
        from rackbank.agents.operator import ClusterKeyRotation

        return ClusterKeyRotation(self.folder).retire(force=force)

    def rotate_operator_key(self, *, force: bool = False) -> Json:
        """Replaces the operator key. Unless forced, the call fails while members are away."""
        from rackbank.agents.operator import rotate_operator_key

        return rotate_operator_key(self.folder, force=force)

    def recover_operator_key(self, *, force: bool = False) -> Json:
        """Makes a new operator key in this folder. Then copy the folder to every machine."""
        from rackbank.agents.operator import recover_operator_key

        return recover_operator_key(self.folder, force=force)

    def enter(self, service_class: str, node: str | None = None) -> None:
        """Moves the calling process, and whatever it starts from now on, into a leaf class.

        `node` says which member to use, if this machine runs several.
        """
        ask(self.folder, "Enter", member=node, node=True, service_class=service_class)

    def _ask(self, request: str, **fields: Any) -> Json:
        return dict(ask(self.folder, request, **fields))


def check_policy(
    file: PathLike, cpus: float = 100.0, demand: Mapping[str, float] | None = None
) -> Json:
    """Checks a policy file, and returns what each class would get in a cluster of `cpus` CPUs.

    Placement is ignored, and a leaf class that `demand` doesn't name wants everything. No cluster
    is needed.
    """
    from rackbank.clients.policies import check

    return check(Path(file), cpus, demand or {})


def import_policy(file: PathLike, *, match_users: bool = False) -> Json:
    """Converts a file of YARN's fair or capacity scheduler, or of Slurm's accounts, to a policy.

    The result has the policy's `text`, the detected `format`, `classes` with the `name` and
    `origin` of each, and `warnings` about what was not carried over. With `match_users`, classes
    also adopt their users' logins. No cluster is needed. Raises `BadInput`.
    """
    from rackbank.policy.importing import SOURCE_BYTES_MAX, convert

    path = Path(file)
    imported = convert(read_text(path, SOURCE_BYTES_MAX), str(path), match_users=match_users)
    return {
        "format": imported.format,
        "text": imported.text,
        "classes": [{"name": name, "origin": origin} for name, origin in imported.origins.items()],
        "warnings": imported.warnings,
    }
