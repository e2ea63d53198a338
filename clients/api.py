"""`Cluster` and `check_policy`.

What needs pydantic is imported where it is used, so that `status` and `exec` start quickly.
"""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rackbank.agents.folders import find_cluster
from rackbank.agents.local.client import ask, await_tree
from rackbank.common.aliases import Json, PathLike
from rackbank.topology.location import parse_location, parse_member_name, parse_place
from rackbank.topology.text.inputs import BadInput, quoted, read_text

if TYPE_CHECKING:
    from rackbank.topology.text.times import When

EVENTS_MAX = 4000


class Cluster:
    """A cluster, reached through any of its members on this machine.

    `folder` is the cluster folder, found as the command line finds it when none is given. Every
    method blocks, and raises `BadInput` or `Failure`.
    """

    def __init__(self, folder: PathLike | None = None) -> None:
        self.folder: Path = find_cluster(folder)

    def status(self) -> Json:
        """The members, the managers and the policy's version."""
        return self._ask("GetStatus")

    def shares(self, of: str = "/") -> Json:
        """Each class's target, usage and demand over the last period, in CPUs.

        `of` is the cluster, a domain such as `/dc1/r7`, or a node.
        """
        return self._ask("GetShares", of=parse_place(of))

    def breakdown(self, by: str, of: str = "/") -> Json:
        """The `rows` of a domain's shares, one for each `rack` or each `node`."""
        if by not in ("rack", "node"):
            raise BadInput(f"shares can't be broken down by {quoted(by)}; use rack or node")
        if not (of := parse_place(of)).startswith("/"):
            raise BadInput(f"{quoted(of)} is one node; to break shares down, name a domain")
        return self._ask("GetBreakdown", by=by, of=of)

    def explain(self, service_class: str) -> Json:
        """What is the `limit` of a class now, and a `text` that says what would help."""
        name = service_class.strip()[:1000].encode(errors="replace").decode()
        return self._ask("Explain", service_class=name)

    def explain_at(self, service_class: str, node: str | None, at: "When") -> Json:
        """Who had a node's CPU in one minute of the last week, and how long a class `waited`.

        `at` is a time as it would be typed, a `datetime`, or Unix seconds. `node` may be None if
        there is only one.
        """
        from rackbank.clients.past.explaining import explain_at

        return explain_at(self.folder, service_class.strip(), node, at)

    def usage(self, since: "When" = "24h", until: "When" = "now", by: str = "class") -> Json:
        """The `rows` of CPU-hours by `class`, `node` or `rack`, and the `gaps` in them."""
        from rackbank.clients.past.usage import usage

        return usage(self.folder, since, until, by)

    def events(self, since: "When | None" = None, limit: int = 200) -> Json:
        """The latest `events`, the oldest first. `since` is a time, as in `explain_at`."""
        from rackbank.topology.text.times import moment_of

        if not 1 <= limit <= EVENTS_MAX:
            raise BadInput(f"a limit of {limit} won't do; give one from 1 to {EVENTS_MAX:,}")
        if not isinstance(since, int | float | None):
            since = moment_of(since, time.time()).timestamp()
        return self._ask("GetEvents", since=since or 0.0, limit=limit)

    def policy(self, version: int | str | None = None) -> Json:
        """The policy in force, or an earlier one: `version`, `text`, `author` and `signed_at`."""
        if version is None:
            document = self._ask("GetDocuments")["policy"]
        else:
            from rackbank.clients.policies import revision

            document = revision(self.history()["policies"], version)
        return {key: document[key] for key in ("version", "text", "author", "signed_at")}

    def history(self) -> Json:
        """The `policies` that have been applied, the oldest first."""
        await_tree(self.folder)
        return self._ask("GetHistory")

    def plan(self, file: PathLike, replay: str | float | None = None) -> Json:
        """What applying a policy file would change, and the usage that is predicted.

        `replay` is how much recorded demand to try it on too: seconds, or such as "7d". It needs
        no operator key.
        """
        from rackbank.clients.policies import Change
        from rackbank.clients.what_if import Replay

        asked = None if replay is None else Replay.of(replay)
        return Change(self.folder, read_text(Path(file)), str(file)).plan(asked)

    def export_history(
        self, since: "When" = "7d", until: "When" = "now", nodes: str | None = None
    ) -> Json:
        """The recorded demand of a hostlist, or of all nodes, as a `scenario` for the simulator."""
        from rackbank.clients.what_if import export_history

        return export_history(self.folder, since, until, nodes)

    def apply(self, file: PathLike, check_version: int | str | None = None) -> Json:
        """Signs a policy file and puts it in force, unless it says what is in force already.

        With `check_version`, it fails unless that is still the version in force.
        """
        from rackbank.clients.policies import Change

        return Change(self.folder, read_text(Path(file)), str(file)).apply(check_version)

    def set_keys(
        self,
        service_class: str,
        keys: Mapping[str, float | str | None],
        check_version: int | str | None = None,
        *,
        create: bool = False,
    ) -> Json:
        """Applies the policy in force with some of one class's keys changed; None removes one."""
        from rackbank.clients.policies import set_keys

        return set_keys(self.folder, service_class, keys, check_version, create=create)

    def rollback(self, version: int | str, check_version: int | str | None = None) -> Json:
        """Applies an earlier policy again, as a new version. `version` may be an `id`."""
        from rackbank.clients.policies import Change

        earlier = self.policy(version)
        change = Change(self.folder, earlier["text"], f"policy version {earlier['version']}")
        return change.apply(check_version, settling=True)

    def mode(self) -> str:
        """`observe`, `static` or `banking`: the mode of every node that `modes` doesn't name."""
        return str(self.modes()["mode"])

    def modes(self) -> Json:
        """The `mode`, the exceptions to it in `nodes_by_mode`, and who is `drained`."""
        from rackbank.clients.modes import ModesInForce

        return ModesInForce(self.folder).describe()

    def set_mode(self, mode: str, nodes: str | None = None) -> Json:
        """`observe` only measures, `static` gives plain weights, and `banking` steers them.

        It is for the nodes of a hostlist; or without one for all, earlier exceptions included.
        """
        from rackbank.clients.modes import ModesInForce, mode_called

        wanted = mode_called(mode)
        return ModesInForce.up_to_date(self.folder).set_mode(wanted, nodes)

    def drain(self, *hostlists: str) -> Json:
        """Has members refuse new work, and hand over their seats and VMs. Other work stays."""
        from rackbank.clients.modes import ModesInForce

        return ModesInForce.up_to_date(self.folder).drain(hostlists)

    def undrain(self, *hostlists: str) -> Json:
        """Has drained members take work again."""
        from rackbank.clients.modes import ModesInForce

        return ModesInForce.up_to_date(self.folder).undrain(hostlists)

    def adoption_plan(
        self, file: PathLike | None = None, nodes: str | None = None, under: str | None = None
    ) -> Json:
        """Each of the `units` on this machine, with the class that a policy gives it.

        `nodes` is a hostlist to ask instead, or `*` for all. `under` is a cgroup to look beneath.
        """
        from rackbank.clients.adoption import plan

        return plan(self.folder, None if file is None else Path(file), nodes, under)

    def forget(self, *targets: str) -> Json:
        """Stops listing members that are dead or have left.

        A target is a hostlist, or a domain such as `/dc1/r7`, for all in it that are gone.
        """
        from rackbank.topology.hostlist import expand_hostlist

        domains = [parse_location(each) for each in targets if each.startswith("/")]
        hostlists = [each for each in targets if not each.startswith("/")]
        names = [parse_member_name(name) for each in hostlists for name in expand_hostlist(each)]
        if not (names or domains):
            raise BadInput("name a member, a hostlist or a domain; / is everyone that is gone")
        return self._ask("ForgetMembers", names=names, domains=domains)

    def rotate_key(self, *, force: bool = False) -> Json:
        """Replaces the cluster key. While members are away the old one works too, unless forced."""
        from rackbank.agents.operator.rotation import ClusterKeys

        return ClusterKeys(self.folder).rotate(force=force)

    def retire_keys(self, *, force: bool = False) -> Json:
        """Ends a rotation, so that only the key in this cluster folder works."""
        from rackbank.agents.operator.rotation import ClusterKeys

        return ClusterKeys(self.folder).retire(force=force)

    def rotate_operator_key(self, *, force: bool = False) -> Json:
        """Replaces the operator key. While members are away it fails, unless forced."""
        from rackbank.agents.operator.rotation import rotate_operator_key

        return rotate_operator_key(self.folder, force=force)

    def recover_operator_key(self, *, force: bool = False) -> Json:
        """Makes a new operator key for this folder, which must then be put on every machine."""
        from rackbank.agents.operator.recovery import recover_operator_key

        return recover_operator_key(self.folder, force=force)

    def enter(self, service_class: str, node: str | None = None) -> None:
        """Moves the calling process, and whatever it starts from now on, into a leaf class.

        `node` picks among several members on this machine.
        """
        ask(self.folder, "Enter", member=node, node=True, service_class=service_class)

    def _ask(self, request: str, **fields: Any) -> Json:
        reply: Json = ask(self.folder, request, **fields)
        return reply


def check_policy(
    file: PathLike, cpus: float = 100.0, demand: Mapping[str, float] | None = None
) -> Json:
    """What each class of a policy file would get of so many CPUs, whatever the placement.

    A leaf that `demand` doesn't name wants everything. No cluster is needed.
    """
    from rackbank.clients.policies import check

    return check(Path(file), cpus, demand or {})


def import_policy(file: PathLike, *, match_users: bool = False) -> Json:
    """The policy for a file of YARN's fair or capacity scheduler, or of Slurm's accounts.

    The result has the policy's `text`, the `format` that the file was found to be in, `classes`
    with the `name` and `origin` of each, and `warnings` of what was not carried over. With
    `match_users`, classes also adopt their users' logins. No cluster is needed. Raises `BadInput`.
    """
    from rackbank.banking.policy.importing import SOURCE_BYTES_MAX, convert

    path = Path(file)
    imported = convert(read_text(path, SOURCE_BYTES_MAX), str(path), match_users=match_users)
    return {
        "format": imported.format,
        "text": imported.text,
        "classes": [{"name": name, "origin": origin} for name, origin in imported.origins.items()],
        "warnings": imported.warnings,
    }
