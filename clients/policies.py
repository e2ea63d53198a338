"""The implementation of checking, planning, applying and editing a policy.

`Cluster` imports this module on first use. The predictions in a plan come from `what_if.py`.
"""

import contextlib
import difflib
import math
import os
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from rackbank.agents.cluster_folder import POLICY, ClusterFolder
from rackbank.agents.folders import DEV_PLAN
from rackbank.agents.network.local_client import ask, await_tree
from rackbank.agents.operator import publish
from rackbank.banking.budgets import entitlements
from rackbank.banking.policy_warnings import change_warnings, policy_warnings
from rackbank.common.aliases import Json
from rackbank.common.errors import BadInput, Failure, RackbankError, quoted
from rackbank.common.text import read_text
from rackbank.policy.changes import changes_between, set_class_keys
from rackbank.policy.classes import Policy, ancestry, parent_of
from rackbank.policy.file import CLASSES_MAX, CPUS_MAX, parse_policy
from rackbank.policy.matching import has_match_rules
from rackbank.policy.templates import INSTANCES_MAX, has_variable

if TYPE_CHECKING:
    from rackbank.clients.what_if import ReplayOptions

DEV_ADOPTION_WARNING = "a dev cluster's nodes share one machine, so `match` adopts nothing here"


class PolicyChange:
    """A proposed change from the policy in force to a new one, which can be planned or applied."""

    def __init__(self, folder: Path, text: str, source: str) -> None:
        self._folder, self._text, self._source = folder, text, source
        self._after = parse_policy(text, source)
        await_tree(folder)
        self._in_force = ask(folder, "GetDocuments")["policy"]
        self._before = parse_policy(self._in_force["text"], "the policy in force")

    @property
    def version(self) -> int:
        """The version of the policy in force."""
        return int(self._in_force["version"])

    def changes(self) -> list[Json]:
        return changes_between(self._before, self._after)

    def plan(self, replay: "ReplayOptions | None" = None) -> Json:
        """Returns what `policy plan --json` prints. A failed prediction becomes a warning."""
        from rackbank.clients.what_if import PolicyComparison

        version, shares = self._in_force["version"], self._shares()
        warnings = self._warnings(shares)
        try:
            warnings += ask(self._folder, "VetEverywhere", text=self._text).get("warnings", [])
        except Failure as error:
            warnings.append(str(error))
        comparison = PolicyComparison(self._folder, self._before, self._after, warnings)
        prediction = replayed = None
        figures: dict[str, Json] = {}
        try:
            prediction, figures = comparison.predict(shares)
        except RackbankError as error:
            warnings.append(f"usage can't be predicted: {error}")
        try:
            replayed = comparison.replay(replay) if replay else None
        except Failure as error:
            warnings.append(f"nothing can be replayed: {error}")
        demand = _demand_by_leaf(self._before, shares)
        mapping = comparison.class_mapping(dict.fromkeys([*self._before.leaves, *demand]))
        counts_as = {old: new for old, new in mapping.items() if self._after.is_leaf(new)}
        inherited: defaultdict[str, float] = defaultdict(float)
        for name, cpus in demand.items():
            inherited[mapping[name]] += cpus
        capacity = shares["capacity"] if shares else None
        before = _fractions_and_targets(self._before, capacity, demand)
        after = _fractions_and_targets(self._after, capacity, inherited)
        listed = self._before.outline.classes | self._after.outline.classes
        texts = self._in_force["text"], self._text
        old, new = (f"{text.rstrip()}\n".splitlines(True) for text in texts)
        return {
            "version": version,
            "changed": self._before != self._after,
            "changes": self.changes(),
            "classes": [
                {"name": name, "before": before.get(name), "after": after.get(name)}
                | figures.get(name, dict.fromkeys(("demand", "usage", "predicted")))
                | {"counts_as": counts_as.get(name)}
                | ({} if name in listed else {"instance": True})
                for name in after | before
            ],
            "diff": "".join(difflib.unified_diff(old, new, f"version {version}", self._source)),
            "prediction": prediction,
            "replay": replayed,
            "warnings": warnings,
        }

    def apply(
        self,
        check_version: int | str | None,
        *,
        resolve_conflicts: bool = False,
        even_if_equal: bool = False,
    ) -> Json:
        """Signs and publishes the new policy, unless it equals the policy in force.

        With `resolve_conflicts`, an equal policy is signed again if that resolves a conflict
        between two policies of one version.
        """
        in_force, version = self._in_force, self._in_force["version"]
        if check_version not in (None, version, str(version)):
            raise Failure(
                f"the policy is at version {version}, not {check_version}: {in_force['author']} "
                "applied it; run `rackbank policy plan` again"
            )
        conflicts = in_force.get("conflicts", [])
        if self._before == self._after and not (even_if_equal or (resolve_conflicts and conflicts)):
            return {"version": version, "changed": False, "warnings": []}
        warnings = self._warnings(self._shares())
        parents = [*in_force.get("stamp", ())[1:], *conflicts]
        document = ClusterFolder.open(self._folder).sign("policy", version + 1, self._text, parents)
        result = publish(self._folder, document)
        return result | {"changed": True, "warnings": result["warnings"] + warnings}

    def _shares(self) -> Json | None:
        """The cluster's present shares, or None if the tree has no figures."""
        with contextlib.suppress(Failure):
            if (shares := ask(self._folder, "GetShares"))["capacity"]:
                return dict(shares)
        return None

    def _warnings(self, shares: Json | None) -> list[str]:
        about_policy = policy_warnings(self._after, shares["capacity"] if shares else None)
        if has_match_rules(self._after) and (self._folder / DEV_PLAN).exists():
            about_policy.append(DEV_ADOPTION_WARNING)
        return about_policy + change_warnings(self._before, self._after)


def set_keys(
    folder: Path,
    name: str,
    keys: Mapping[str, float | str | None],
    check_version: int | str | None,
    *,
    create: bool,
) -> Json:
    """Edits one class in the text of the policy in force, and applies the result.

    The cluster folder's policy file follows, or applying it later would undo the change.
    """
    if not (keys or create):
        raise BadInput("there is nothing to set; give a key, such as --share or --max")
    await_tree(folder)
    in_force = ask(folder, "GetDocuments")["policy"]
    text = set_class_keys(in_force["text"], name, keys, create=create)
    change = PolicyChange(folder, text, "the new policy")
    # Check against the version that was edited, so that a concurrent change isn't overwritten.
    applied = change.apply(in_force["version"] if check_version is None else check_version)
    path = folder / POLICY
    is_saved = applied["changed"] and _update_file(path, in_force["text"], text)
    return applied | {"changes": change.changes(), "file": str(path) if is_saved else None}


def _update_file(path: Path, before: str, after: str) -> bool:
    """Rewrites a policy file, unless it has edits of its own or can't be written.

    It is written in place, since a new file would lack its owner, its ACL and its other links.
    """
    with contextlib.suppress(BadInput, OSError):
        if read_text(path).strip() == before.strip():
            original = path.read_bytes()
            try:
                _overwrite(path, after.encode())
            except OSError:
                _overwrite(path, original)
                raise
            return True
    return False


def _overwrite(path: Path, content: bytes) -> None:
    """Truncates last, so that on a full disk the old content still has its room."""
    with path.open("r+b") as file:
        file.write(content)
        file.truncate()
        os.fsync(file.fileno())


def find_version(history: list[Json], wanted: int | str) -> Json:
    """Finds a policy by id or by version. Of two with one version, it takes the winner."""
    for each in sorted(history, key=lambda each: each["conflict"]):
        if str(wanted).strip() in (each["id"], str(each["version"])):
            return each
    raise BadInput(
        f"the history has no version {quoted(wanted)}; it runs from {history[0]['version']} "
        f"to {history[-1]['version']}, as `rackbank policy history` shows"
    )


def check(file: Path, cpus: float, demand: Mapping[str, float]) -> Json:
    """The implementation of `check_policy`."""
    policy = parse_policy(read_text(file), str(file))
    if not 0 < cpus <= CPUS_MAX:
        raise BadInput(f"--cpus: {cpus:g} won't do; give a number above 0, up to {CPUS_MAX:,.0f}")
    if len(demand) > CLASSES_MAX + INSTANCES_MAX:
        raise BadInput(f"--demand: more than {INSTANCES_MAX:,} instances can't be busy; name fewer")
    demand = {
        n if has_variable(n) else policy.canonical_name(n): wanted for n, wanted in demand.items()
    }
    for name, wanted in demand.items():
        if name not in policy.outline.leaves:
            policy.require_leaf(name)
        if not wanted >= 0:
            raise BadInput(f"--demand: {wanted:g} for {quoted(name)} won't do; give 0 or more CPUs")
    tree = _shown_tree(policy, demand)
    classes = [
        {
            "name": name,
            "leaf": name in tree.leaves,
            "fraction": _round(target / cpus),
            "cpus": _round(target),
        }
        | ({"template": template} if (template := tree.classes[name].template) else {})
        for name, target in _targets(tree, cpus, demand).items()
    ]
    return {"classes": classes, "warnings": policy_warnings(policy, cpus)}


def _shown_tree(policy: Policy, named: Collection[str]) -> Policy:
    """The class tree with the named instances. A template without any counts as one instance."""
    outline = policy.outline
    tree = outline.with_instances(named)
    kept = {each for name in named for each in ancestry(name)}
    parents = {parent_of(name) for name in tree.classes if name not in outline.classes}
    replaced = {
        name
        for parent in parents
        for name in tree.children[parent]
        if has_variable(name.rpartition("/")[2]) and name not in kept
    }
    classes = [each for n, each in tree.classes.items() if replaced.isdisjoint(ancestry(n))]
    return tree.with_classes(classes) if replaced else tree


def _demand_by_leaf(policy: Policy, shares: Json | None) -> dict[str, float]:
    rows = shares["classes"] if shares else ()
    return {r["name"]: r["demand"] for r in rows if r["demand"] and policy.is_leaf(r["name"])}


def _fractions_and_targets(
    policy: Policy, capacity: float | None, demand: Mapping[str, float]
) -> dict[str, Json]:
    """Each class's fraction, and its target at the present demand if the `capacity` is known."""
    tree, cpus = _shown_tree(policy, demand), capacity or 100.0
    targets = _targets(tree, cpus, {name: demand.get(name, 0.0) for name in tree.leaves})
    return {
        name: {
            "fraction": _round(all_busy / cpus),
            "target": _round(targets[name]) if capacity else None,
        }
        for name, all_busy in _targets(tree, cpus, {}).items()
    }


def _targets(policy: Policy, cpus: float, demand: Mapping[str, float]) -> dict[str, float]:
    """Each class's target in CPUs. A leaf that `demand` doesn't name wants everything."""
    entitled = entitlements(policy, cpus, dict.fromkeys(policy.leaves, math.inf) | dict(demand))
    return {name: each.target for name, each in entitled.items()}


def _round(amount: float) -> float:
    """Rounds floating-point noise away, so that 60 isn't printed as 59.99999999999999."""
    return float(f"{amount:.13g}") if amount > 1e-15 else 0.0
