"""Gives each draft a class name: its own wherever that is allowed, and otherwise one like it."""

import itertools

from rackbank.banking.policy.file import is_name_part
from rackbank.banking.policy.importing.draft import Draft, ImportRemarks
from rackbank.topology.text.inputs import quoted


def name_classes(parent: Draft, diagnostics: ImportRemarks, prefix: str = "") -> dict[str, Draft]:
    """Names the classes beneath `parent`, depth first. An invalid name is replaced by a similar
    one."""
    # Valid names are reserved first, so that none is lost to a sibling that is renamed.
    kept = {each.name for each in parent.children if not each.is_added and is_name_part(each.name)}
    taken, classes = set(kept), {}
    for draft in parent.children:
        part = draft.name
        if draft.is_added or part not in kept:
            taken.add(part := _unused_name(_valid_name(part), taken))
        diagnostics.check_length(draft.place, name := prefix + part)
        if part != draft.name and not draft.is_added:
            diagnostics.warn(
                "classes are renamed",
                draft.place,
                f"{quoted(draft.origin)} is renamed {quoted(name)}, to be a valid class name",
            )
        classes[name] = draft
        classes |= name_classes(draft, diagnostics, f"{name}/")
    return classes


def _valid_name(name: str) -> str:
    part = "".join(each if is_name_part(f"_{each}") else "_" for each in name)
    return part if is_name_part(part) else f"_{part}"


def _unused_name(part: str, taken: set[str]) -> str:
    numbered = (f"{part}-{count}" for count in itertools.count(2))
    return next(each for each in itertools.chain([part], numbered) if each not in taken)
