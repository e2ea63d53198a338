"""The flat file that `sacctmgr dump` writes and `sacctmgr load` reads."""

import re
from collections.abc import Iterator

from rackbank.banking.policy.importing.draft import ImportRemarks
from rackbank.banking.policy.importing.slurm.associations import ROOT, Association, associate
from rackbank.banking.policy.importing.slurm.columns import content
from rackbank.topology.text.inputs import quoted, suggestion

START = re.compile(r"^[ \t]*+(cluster|parent|account|user|qos)[ \t]*+[-–][ \t]*+", re.I | re.M)

_VALUE = re.compile(
    # Slurm escapes nothing, so only what follows a quote shows that it is the closing one.
    r"""\s*+(?:(['"])(?P<quoted>.*?)\1|[‘“](?P<curly>.*?)[’”]"""
    # A colon stays within a time, and within gres/gpu:a100.
    r"""|(?!['"‘“])(?P<bare>(?:gres/[\w.-]{1,64}+:|:[0-9]|[^:#])*+))\s*+(?::|#.*|$)"""
)
_KEY = re.compile(r"[\s:]*+(?:(\w++)\s*+[+-]?=|#.*|$)")
_MISSPELT = re.compile(
    r"""\w++\s*+-\s*+['"]|(?:parent|account|user)[\s:=]++['"]|[^#]*?:\w++=""", re.I
)


def read(text: str, diagnostics: ImportRemarks) -> list[Association]:
    """Reads the flat file that `sacctmgr dump` writes and `sacctmgr load` reads."""
    associations, cluster, parent = [], "", ROOT
    parents: dict[str, int] = {}
    for line, title, name, settings in _dump_entries(text, diagnostics):
        if title == "cluster":
            if (cluster := cluster or name).lower() != name.lower():
                raise diagnostics.fault(
                    line, f"{quoted(name)} is a second cluster; give each a file of its own"
                )
            associations.append(associate(line, ROOT, "", "", settings, diagnostics))
        elif title == "parent":
            diagnostics.check_length(line, name)
            parents.setdefault(parent := name, line)
        elif title == "account":
            associations.append(associate(line, name, "", parent, settings, diagnostics))
        elif title == "user":
            associations.append(associate(line, parent, name, "", settings, diagnostics))
        else:
            diagnostics.leave_out("QOS")
    accounts = dict.fromkeys(
        [ROOT, *(each.account.lower() for each in associations if not each.user)]
    )
    for name, line in parents.items():
        if name.lower() not in accounts:
            remedy = suggestion(name, filter(str.isprintable, accounts))
            raise diagnostics.fault(
                line, f"the parent {quoted(name)} has no Account line; {remedy}"
            )
    return associations


def _dump_entries(
    text: str, diagnostics: ImportRemarks
) -> Iterator[tuple[int, str, str, dict[str, str]]]:
    """Each entry's line number, kind (such as "account"), name and settings."""
    for number, raw in content(text, diagnostics):
        line = raw.strip()
        if start := START.match(line):
            name, offset = _dump_value(line, start.end(), number, diagnostics)
            if not name:
                raise diagnostics.fault(number, f"the {start[1]} has no name; give it one")
            settings = {}
            while (key := _KEY.match(line, offset)) and key[1]:
                settings[key[1]], offset = _dump_value(line, key.end(), number, diagnostics)
            if not key:
                raise diagnostics.fault(
                    number, f"{quoted(line[offset:])} won't do; write settings as in :Fairshare=10"
                )
            yield number, start[1].lower(), name, settings
        elif _MISSPELT.match(line):
            # To skip a misspelt entry would put those after it under the wrong parent.
            raise diagnostics.fault(
                number,
                f"{quoted(line)} won't do; start it with Cluster, Parent, Account, User or QOS, "
                "then a hyphen",
            )
        else:
            diagnostics.warn(
                "lines are skipped", number, f"{quoted(line)} is no entry, and is skipped"
            )


def _dump_value(line: str, offset: int, number: int, diagnostics: ImportRemarks) -> tuple[str, int]:
    if not (match := _VALUE.match(line, offset)):
        raise diagnostics.fault(
            number, f"the quote in {quoted(line[offset:])} is never closed; close it"
        )
    return (match["quoted"] or match["curly"] or match["bare"] or "").strip(), match.end()
