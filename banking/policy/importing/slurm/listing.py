"""The table that `sacctmgr show assoc` or `sshare` prints. Columns are found by their titles."""

import re

from rackbank.banking.policy.importing.draft import ImportRemarks
from rackbank.banking.policy.importing.slurm.associations import (
    NEEDED_KEYS,
    ROOT,
    SHARE_KEYS,
    Association,
    associate,
    key_of,
)
from rackbank.banking.policy.importing.slurm.columns import split_table
from rackbank.topology.text.inputs import listed, quoted

COMMAND = "sacctmgr -P show assoc format=Account,User,ParentName,Share,GrpTRES"
HEADER = re.compile(
    r"^(?![ \t]*+[#$])(?!.*(?:=|sacctmgr))(?=.*\baccount\b)"
    r"(?=.*\b(?:user|share|shares|rawshares|fairshare|parentname)\b)"
    r"(?:(?=.*(?:[|\t]|[,;]\S))|(?=.*\n[ \t\n]*+-++ +-))",
    re.I | re.M,
)
_PARENT_KEYS = "parentname", "parname", "parent"
_NAMING_KEYS = {"cluster", "account", "user", *_PARENT_KEYS}


def read(text: str, diagnostics: ImportRemarks) -> list[Association]:
    """Reads the table that `sacctmgr show assoc` or `sshare` prints, finding columns by title."""
    header, rows = split_table(text, (_NAMING_KEYS | NEEDED_KEYS) - {"cluster"}, diagnostics)
    keys = [key_of(title) for title in header.cells]
    if "account" not in keys or not {*keys} & {*SHARE_KEYS}:
        raise diagnostics.fault(header.line, f"Account or Share is not a column; run `{COMMAND}`")
    associations, indents, clusters = [], [], dict[str, int]()
    for row in rows:
        line, cells = row.line, row.cells
        named = {key: cell.strip() for key, cell in zip(keys, cells, strict=True)}
        if not named["account"]:
            raise diagnostics.fault(line, "the row has no account; fill it in, or take the row out")
        clusters.setdefault(named.get("cluster", ""), line)
        parent = next((named[key] for key in _PARENT_KEYS if key in named), "")
        settings = {
            title: cell.strip()
            for title, key, cell in zip(header.cells, keys, cells, strict=True)
            if key and key not in _NAMING_KEYS
        }
        user = named.get("user", "")
        associations.append(associate(line, named["account"], user, parent, settings, diagnostics))
        indents.append(cells[keys.index("account")].index(named["account"]))
    if len(clusters) > 1:
        raise diagnostics.fault(
            [*clusters.values()][1],
            f"there are several clusters, {listed([*map(quoted, clusters)])}; list one, by adding "
            "cluster=NAME to sacctmgr's arguments",
        )
    _check_accounts(associations, header.line, "user" in keys, diagnostics)
    if any(each.parent for each in associations) or not _set_parents_from_indents(
        associations, indents
    ):
        _warn_of_orphans(associations, diagnostics)
    return associations


def _warn_of_orphans(associations: list[Association], diagnostics: ImportRemarks) -> None:
    accounts = [each for each in associations if not each.user and each.account.lower() != ROOT]
    if orphans := [each for each in accounts if not each.parent]:
        diagnostics.warn(
            "accounts have no parent",
            orphans[0].line,
            f"no parent is given for {listed([quoted(each.account) for each in orphans])}; each is "
            f"put at the top, which is wrong if it is nested; run `{COMMAND}`",
        )


def _check_accounts(
    associations: list[Association], header_line: int, names_users: bool, diagnostics: ImportRemarks
) -> None:
    seen = set()
    for each in associations:
        if not each.user:
            if each.account in seen and not names_users:
                raise diagnostics.fault(
                    each.line,
                    f"{quoted(each.account)} has several rows, and no User column tells its own "
                    f"from its users'; run `{COMMAND}`",
                )
            seen.add(each.account)
    if associations and not seen:
        raise diagnostics.fault(
            header_line,
            "every row is a user's, so no account's share is given; leave out user=, and run "
            f"`{COMMAND}`",
        )


def _set_parents_from_indents(associations: list[Association], indents: list[int]) -> bool:
    """Sets each parent from the indents, and returns whether that was possible.

    With `tree`, sacctmgr indents each row by one space more than its parent. Unless every row fits
    that pattern, the spaces are accidental and mean nothing.
    """
    if not associations or associations[0].account.lower() != ROOT:
        return False
    path, parents = [ROOT], [""]
    for each, indent in zip(associations[1:], indents[1:], strict=True):
        if not 0 < (depth := indent - indents[0]) <= len(path):
            return False
        del path[depth:]
        parents.append(path[-1])
        if not each.user:
            path.append(each.account)
        elif path[-1].lower() != each.account.lower():
            return False
    for each, parent in zip(associations, parents, strict=True):
        each.parent = parent
    return True
