"""The flat file that `sacctmgr dump` writes and `sacctmgr load` reads."""

import re
from collections.abc import Iterator

from rackbank.banking.policy.importing.draft import Report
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


def read(text: str, report: Report) -> list[Association]:
    associations, cluster, parent = [], "", ROOT
    parents: dict[str, int] = {}
    for line, title, name, settings in _entries(text, report):
        if title == "cluster":
            if (cluster := cluster or name).lower() != name.lower():
                raise report.fault(
                    line, f"{quoted(name)} is a second cluster; give each a file of its own"
                )
            associations.append(associate(line, ROOT, "", "", settings, report))
        elif title == "parent":
            report.check_length(line, name)
            parents.setdefault(parent := name, line)
        elif title == "account":
            associations.append(associate(line, name, "", parent, settings, report))
        elif title == "user":
            associations.append(associate(line, parent, name, "", settings, report))
        else:
            report.leave_out("QOS")
    accounts = dict.fromkeys(
        [ROOT, *(each.account.lower() for each in associations if not each.user)]
    )
    for name, line in parents.items():
        if name.lower() not in accounts:
            remedy = suggestion(name, filter(str.isprintable, accounts))
            raise report.fault(line, f"the parent {quoted(name)} has no Account line; {remedy}")
    return associations


def _entries(text: str, report: Report) -> Iterator[tuple[int, str, str, dict[str, str]]]:
    for number, raw in content(text, report):
        line = raw.strip()
        if start := START.match(line):
            name, at = _value(line, start.end(), number, report)
            if not name:
                raise report.fault(number, f"the {start[1]} has no name; give it one")
            settings = {}
            while (key := _KEY.match(line, at)) and key[1]:
                settings[key[1]], at = _value(line, key.end(), number, report)
            if not key:
                raise report.fault(
                    number, f"{quoted(line[at:])} won't do; write settings as in :Fairshare=10"
                )
            yield number, start[1].lower(), name, settings
        elif _MISSPELT.match(line):
            # To skip a misspelt entry would put those after it under the wrong parent.
            raise report.fault(
                number,
                f"{quoted(line)} won't do; start it with Cluster, Parent, Account, User or QOS, "
                "then a hyphen",
            )
        else:
            report.warn("lines are skipped", number, f"{quoted(line)} is no entry, and is skipped")


def _value(line: str, at: int, number: int, report: Report) -> tuple[str, int]:
    if not (found := _VALUE.match(line, at)):
        raise report.fault(number, f"the quote in {quoted(line[at:])} is never closed; close it")
    return (found["quoted"] or found["curly"] or found["bare"] or "").strip(), found.end()
