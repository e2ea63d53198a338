"""One line of a dump or one row of a listing: an account, or a user in an account."""

import functools
import re
from dataclasses import dataclass

from rackbank.banking.policy.importing.draft import ImportRemarks
from rackbank.banking.policy.importing.numbers import number
from rackbank.topology.text.inputs import BadInput, quoted

ROOT = "root"
_USE_PARENT = "parent", "2147483647"
"""A table has the word `parent`, and a dump may have the number that stands for it."""
_UNSET = "", "-1", "4294967295"
SHARE_KEYS = "share", "shares", "rawshares", "fairshare"
"""In order of preference: beside RawShares, sshare's FairShare is a measure of past usage."""
_DEFAULT_KEYS = "defaultaccount", "defacct"
NEEDED_KEYS = {*SHARE_KEYS, *_DEFAULT_KEYS, "grptres", "grpcpus"}
_DESCRIPTIVE_KEYS = {"description", "descr", "organization", "org", "comment", "id", "lineage"}


@dataclass(slots=True)
class Association:
    """Slurm's record of an account, or of a user in an account: one line of a dump or a table."""

    line: int
    account: str
    user: str
    """Empty for the account's own association."""
    parent: str
    share: float | None
    """None for `Fairshare=parent`."""
    cpus_max: float | None
    is_default: bool
    """Whether the account is the user's default."""


@functools.lru_cache(maxsize=256)
def key_of(title: str) -> str:
    return re.sub(r"[\s_]", "", title.lower())


def associate(
    line: int,
    account: str,
    user: str,
    parent: str,
    settings: dict[str, str],
    diagnostics: ImportRemarks,
) -> Association:
    """`settings` is keyed by column title, as the file spells it."""
    diagnostics.check_length(line, max(account, parent, key=len))
    values = {key_of(title): value for title, value in settings.items()}
    for title, value in settings.items():
        if value and key_of(title) not in NEEDED_KEYS and key_of(title) not in _DESCRIPTIVE_KEYS:
            diagnostics.leave_out(title)
    text = next((values[key] for key in SHARE_KEYS if key in values), "").lower()
    with diagnostics.at(line):
        share = (
            None
            if text in _USE_PARENT
            else 1.0
            if text in _UNSET
            else _whole_number(text, "the share")
        )
        cpus_max = _cpus_max(values, diagnostics)
    if user and cpus_max is not None:
        diagnostics.leave_out("GrpTRES of users")
    is_default = any(values.get(key, "").lower() == account.lower() for key in _DEFAULT_KEYS)
    user = user and diagnostics.login(line, user)
    return Association(line, account, user, parent, share, cpus_max, is_default)


def _whole_number(text: str, setting: str) -> float:
    # Slurm has no fractions, so 1.000 could be a spreadsheet's one or its thousand.
    if not re.fullmatch(r"\+?[0-9]++(?:\.00?)?", text):
        raise BadInput(f"{setting} {quoted(text)} won't do; write a whole number, in digits alone")
    return number(text, setting)


def _cpus_max(values: dict[str, str], diagnostics: ImportRemarks) -> float | None:
    text = values.get("grpcpus", "")
    for term in filter(str.strip, values.get("grptres", "").split(",")):
        name, equals, value = (each.strip() for each in term.lower().partition("="))
        if not equals and name not in _UNSET and not name.endswith("+"):
            raise BadInput(f"GrpTRES {quoted(values['grptres'])} won't do; write it as cpu=64")
        if name == "cpu":
            text = value
        elif equals:
            diagnostics.leave_out(f"{name} in GrpTRES")
    if text in _UNSET:
        return None
    return _whole_number(text.removesuffix("k"), "the limit on CPUs") * (
        1024 if text[-1] == "k" else 1
    )
