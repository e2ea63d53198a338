"""One line of a dump or one row of a listing: an account, or a user in an account."""

import functools
import re
from dataclasses import dataclass

from rackbank.banking.policy.importing.draft import ImportRemarks
from rackbank.banking.policy.importing.numbers import number
from rackbank.topology.text.inputs import BadInput, quoted

ROOT = "root"
_USE_PARENT = "parent", "2147483647"
"""A listing has the word, and a dump may have the number that stands for it."""
_UNSET = "", "-1", "4294967295"
SHARE_KEYS = "share", "shares", "rawshares", "fairshare"
"""In this order, since sshare's FairShare, beside its RawShares, is a measure of past usage."""
_DEFAULT_KEYS = "defaultaccount", "defacct"
NEEDED_KEYS = {*SHARE_KEYS, *_DEFAULT_KEYS, "grptres", "grpcpus"}
_DESCRIPTIVE_KEYS = {"description", "descr", "organization", "org", "comment", "id", "lineage"}


@dataclass(slots=True)
class Association:
    line: int
    account: str
    user: str
    """Empty for the account's own."""
    parent: str
    share: float | None
    """None for `parent`."""
    cpus_max: float | None
    is_default: bool


@functools.lru_cache(maxsize=256)
def key_of(title: str) -> str:
    return re.sub(r"[\s_]", "", title.lower())


def associate(
    line: int,
    account: str,
    user: str,
    parent: str,
    settings: dict[str, str],
    remarks: ImportRemarks,
) -> Association:
    """`settings` are by title, as the file spells it."""
    remarks.check_length(line, max(account, parent, key=len))
    stated = {key_of(title): value for title, value in settings.items()}
    for title, value in settings.items():
        if value and key_of(title) not in NEEDED_KEYS and key_of(title) not in _DESCRIPTIVE_KEYS:
            remarks.leave_out(title)
    text = next((stated[key] for key in SHARE_KEYS if key in stated), "").lower()
    with remarks.at(line):
        share = (
            None if text in _USE_PARENT else 1.0 if text in _UNSET else _whole(text, "the share")
        )
        cpus_max = _cpus_max(stated, remarks)
    if user and cpus_max is not None:
        remarks.leave_out("GrpTRES of users")
    is_default = any(stated.get(key, "").lower() == account.lower() for key in _DEFAULT_KEYS)
    user = user and remarks.login(line, user)
    return Association(line, account, user, parent, share, cpus_max, is_default)


def _whole(text: str, setting: str) -> float:
    # Slurm has no fractions, so 1.000 could be a spreadsheet's one or its thousand.
    if not re.fullmatch(r"\+?[0-9]++(?:\.00?)?", text):
        raise BadInput(f"{setting} {quoted(text)} won't do; write a whole number, in digits alone")
    return number(text, setting)


def _cpus_max(stated: dict[str, str], remarks: ImportRemarks) -> float | None:
    text = stated.get("grpcpus", "")
    for term in filter(str.strip, stated.get("grptres", "").split(",")):
        name, equals, value = (each.strip() for each in term.lower().partition("="))
        if not equals and name not in _UNSET and not name.endswith("+"):
            raise BadInput(f"GrpTRES {quoted(stated['grptres'])} won't do; write it as cpu=64")
        if name == "cpu":
            text = value
        elif equals:
            remarks.leave_out(f"{name} in GrpTRES")
    if text in _UNSET:
        return None
    return _whole(text.removesuffix("k"), "the limit on CPUs") * (1024 if text[-1] == "k" else 1)
