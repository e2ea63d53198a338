"""Checking, planning and applying policies. `api` loads this only when it is needed."""

import contextlib
import difflib
import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from rackbank.agents.cluster_folder import ClusterFolder
from rackbank.agents.folders import DEV_PLAN
from rackbank.agents.local.client import ask, await_tree
from rackbank.agents.operator.signing import publish
from rackbank.banking.adoption.matching import adopts
from rackbank.banking.budgets import entitlements
from rackbank.banking.policy.advice import warnings_about, warnings_about_change
from rackbank.banking.policy.changes import changes_between
from rackbank.banking.policy.file import CPUS_MAX, parse_policy
from rackbank.banking.policy.tree import Policy
from rackbank.common.aliases import Json
from rackbank.topology.text.inputs import BadInput, Failure, RackbankError, quoted, read_text

if TYPE_CHECKING:
    from rackbank.clients.what_if import Replay

DEV_ADOPTS_NOTHING = "a dev cluster's nodes share one machine, so `match` adopts nothing here"


class Change:
    """From the policy in force to another."""

    def __init__(self, folder: Path, text: str, source: str) -> None:
        self._folder, self._text, self._source = folder, text, source
        self._after = parse_policy(text, source)
        await_tree(folder)
        self._held = ask(folder, "GetDocuments")["policy"]
        self._before = parse_policy(self._held["text"], "the policy in force")

    def changes(self) -> list[Json]:
        return changes_between(self._before, self._after)

    def plan(self, replay: "Replay | None" = None) -> Json:
        from rackbank.clients.what_if import Trial

        version, shares = self._held["version"], self._shares()
        warnings = self._warnings(shares)
        try:
            ask(self._folder, "VetEverywhere", text=self._text)
        except Failure as error:
            warnings.append(str(error))
        trial = Trial(self._folder, self._before, self._after, warnings)
        prediction = replayed = None
        figures: dict[str, Json] = {}
        try:
            prediction, figures = trial.predict(shares)
        except RackbankError as error:
            warnings.append(f"usage can't be predicted: {error}")
        try:
            replayed = trial.replay(replay) if replay else None
        except Failure as error:
            warnings.append(f"nothing can be replayed: {error}")
        heirs = {
            n: f for n, f in trial.fates(self._before.leaves).items() if f in self._after.leaves
        }
        before, after = (_amounts(policy, shares) for policy in (self._before, self._after))
        old, new = (
            f"{text.rstrip()}\n".splitlines(True) for text in (self._held["text"], self._text)
        )
        return {
            "version": version,
            "changed": self._before != self._after,
            "changes": self.changes(),
            "classes": [
                {"name": name, "before": before.get(name), "after": after.get(name)}
                | figures.get(name, dict.fromkeys(("demand", "usage", "predicted")))
                | {"counts_as": heirs.get(name)}
                for name in after | before
            ],
            "diff": "".join(difflib.unified_diff(old, new, f"version {version}", self._source)),
            "prediction": prediction,
            "replay": replayed,
            "warnings": warnings,
        }

    def apply(self, check_version: int | str | None, *, settling: bool = False) -> Json:
        """With `settling`, an unchanged policy is signed anew if that closes a conflict."""
        held, version = self._held, self._held["version"]
        if check_version not in (None, version, str(version)):
            raise Failure(
                f"the policy is at version {version}, not {check_version}: {held['author']} "
                "applied it; run `rackbank policy plan` again"
            )
        conflicts = held.get("conflicts", [])
        if self._before == self._after and not (settling and conflicts):
            return {"version": version, "changed": False, "warnings": []}
        warnings = self._warnings(self._shares())
        parents = [*held.get("stamp", ())[1:], *conflicts]
        document = ClusterFolder.open(self._folder).sign("policy", version + 1, self._text, parents)
        result = publish(self._folder, document)
        return result | {"changed": True, "warnings": result["warnings"] + warnings}

    def _shares(self) -> Json | None:
        with contextlib.suppress(Failure):
            if (shares := ask(self._folder, "GetShares"))["capacity"]:
                return dict(shares)
        return None

    def _warnings(self, shares: Json | None) -> list[str]:
        about_policy = warnings_about(self._after, shares["capacity"] if shares else None)
        if adopts(self._after) and (self._folder / DEV_PLAN).exists():
            about_policy.append(DEV_ADOPTS_NOTHING)
        return about_policy + warnings_about_change(self._before, self._after)


def set_keys(
    folder: Path,
    name: str,
    keys: Mapping[str, float | str | None],
    check_version: int | str | None,
    *,
    create: bool,
) -> Json:
    from rackbank.banking.policy.editing import with_keys

    if not (keys or create):
        raise BadInput("there is nothing to set; give --share, --min, --max or --node-min")
    await_tree(folder)
    held = ask(folder, "GetDocuments")["policy"]
    change = Change(folder, with_keys(held["text"], name, keys, create=create), "the new policy")
    # What is edited is this version, so nobody's change in between may be lost.
    applied = change.apply(held["version"] if check_version is None else check_version)
    return applied | {"changes": change.changes()}


def revision(history: list[Json], wanted: int | str) -> Json:
    """By its id, or by its version, which means the one that didn't lose a conflict."""
    for each in sorted(history, key=lambda each: each["conflict"]):
        if str(wanted).strip() in (each["id"], str(each["version"])):
            return each
    raise BadInput(
        f"the history has no version {quoted(wanted)}; it runs from {history[0]['version']} "
        f"to {history[-1]['version']}, as `rackbank policy history` shows"
    )


def check(file: Path, cpus: float, demand: Mapping[str, float]) -> Json:
    policy = parse_policy(read_text(file), str(file))
    if not 0 < cpus <= CPUS_MAX:
        raise BadInput(f"--cpus: {cpus:g} won't do; give a number above 0, up to {CPUS_MAX:,.0f}")
    for name, wanted in demand.items():
        policy.require_leaf(name)
        if not wanted >= 0:
            raise BadInput(f"--demand: {wanted:g} for {quoted(name)} won't do; give 0 or more CPUs")
    classes = [
        {
            "name": name,
            "leaf": name in policy.leaves,
            "fraction": _tidy(target / cpus),
            "cpus": _tidy(target),
        }
        for name, target in _targets(policy, cpus, demand).items()
    ]
    return {"classes": classes, "warnings": warnings_about(policy, cpus)}


def _amounts(policy: Policy, shares: Json | None) -> dict[str, Json]:
    """Each class's fraction, and its target at the present demand if that is known."""
    capacity = shares["capacity"] if shares else 100.0
    demand = {each["name"]: each["demand"] for each in shares["classes"]} if shares else {}
    targets = _targets(policy, capacity, {name: demand.get(name, 0.0) for name in policy.leaves})
    return {
        name: {
            "fraction": _tidy(cpus / capacity),
            "target": _tidy(targets[name]) if shares else None,
        }
        for name, cpus in _targets(policy, capacity, {}).items()
    }


def _targets(policy: Policy, cpus: float, demand: Mapping[str, float]) -> dict[str, float]:
    """A leaf that `demand` doesn't name wants everything."""
    entitled = entitlements(policy, cpus, dict.fromkeys(policy.leaves, math.inf) | dict(demand))
    return {name: each.target for name, each in entitled.items()}


def _tidy(amount: float) -> float:
    """Without the dust of floating point, so that 60 isn't 59.99999999999999."""
    return float(f"{amount:.13g}") if amount > 1e-15 else 0.0
