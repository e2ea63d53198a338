"""Turns another scheduler's share tree into a policy, recognising its file by content.

A reader makes a tree of `Draft`s under the scheduler's own names. These are then named as classes
and written out, and the text is read back, so that only a sound policy ever leaves.
"""

import re
from dataclasses import dataclass

from rackbank.banking.policy.file import parse_policy
from rackbank.banking.policy.importing.draft import Draft, ImportRemarks
from rackbank.banking.policy.importing.matching import matched_users
from rackbank.banking.policy.importing.naming import name_classes
from rackbank.banking.policy.importing.slurm import accounts, dump, listing
from rackbank.banking.policy.importing.writing import policy_text
from rackbank.banking.policy.importing.yarn import capacity, fair, properties
from rackbank.topology.text.forms import blank_above, first_form
from rackbank.topology.text.inputs import FILE_BYTES_MAX, BadInput, quoted
from rackbank.topology.text.markup import load_xml

SOURCE_BYTES_MAX = 16 * 1024 * 1024
"""A dump spends about 100 bytes on a user, of which the policy keeps only the name."""
LINES_MAX = 500_000
ELEMENTS_MAX = 500_000

_TITLES = {
    "yarn-fair": "YARN's fair scheduler",
    "yarn-capacity": "YARN's capacity scheduler",
    "slurm-accounts": "Slurm's accounts",
}
_PASTED = re.compile(
    r"^(?:```.*|(?:[\w@:~/.-]*+|\[[\w@~/. -]*+\])[$#] *+$|PS .*> *+$)|\x1b\[[0-9;]*+[mK]", re.M
)
"""What comes along from a page or a terminal: a fence, a shell's idle prompt, or colours."""
_XML = re.compile(r"^[ \t]*+<[?!A-Za-z]", re.M)
_JSON = re.compile(r'^[ \t]*+(?:\[\s*+)?\{\s*+"', re.M)


@dataclass(frozen=True, slots=True)
class Imported:
    format: str
    text: str
    origins: dict[str, str]
    """For each class, the queue or account that it came from."""
    warnings: list[str]


def convert(text: str, source: str, *, match_users: bool = False) -> Imported:
    remarks = ImportRemarks(source)
    if text.count("\n") > LINES_MAX:
        raise remarks.fault(LINES_MAX + 1, f"more lines than the limit of {LINES_MAX:,}; drop some")
    kind, root = _read(_PASTED.sub("", text), remarks)
    classes = name_classes(root, remarks)
    matched = matched_users(classes, remarks) if match_users else {}
    policy = policy_text(_TITLES[kind], classes, matched, remarks)
    if len(policy.encode()) > FILE_BYTES_MAX:
        raise BadInput(
            f"{source}: its policy would be larger than the limit of {FILE_BYTES_MAX >> 20}M; "
            "import a file that lists fewer users"
        )
    parse_policy(policy, f"the policy for {source}")
    origins = {name: draft.origin for name, draft in classes.items()}
    return Imported(kind, policy, origins, remarks.warnings())


def _read(text: str, remarks: ImportRemarks) -> tuple[str, Draft]:
    form, start = first_form(text, (_XML, _JSON, properties.LINE, dump.START, listing.HEADER))
    if form is None:
        raise BadInput(
            f"{remarks.source}: no line names a queue or an account; give YARN's "
            "fair-scheduler.xml or capacity-scheduler.xml, or what `sacctmgr dump` or "
            f"`{listing.COMMAND}` writes"
        )
    if form is dump.START:
        return "slurm-accounts", accounts.build(dump.read(text, remarks), remarks)
    if form is properties.LINE:
        return "yarn-capacity", capacity.read(properties.from_lines(text), remarks)
    text = blank_above(text, start)
    if form is listing.HEADER:
        return "slurm-accounts", accounts.build(listing.read(text, remarks), remarks)
    if form is _JSON:
        return "yarn-capacity", capacity.read(properties.from_json(text, remarks), remarks)
    outer = load_xml(text, remarks, "allocations", "configuration", elements_max=ELEMENTS_MAX)
    if outer.is_a("allocations"):
        return "yarn-fair", fair.read(outer, remarks)
    if outer.is_a("configuration"):
        return "yarn-capacity", capacity.read(properties.from_xml(outer, remarks), remarks)
    raise remarks.fault(
        outer.line,
        f"the outermost element is {quoted(outer.tag)}; give a file of YARN's that starts with "
        "<allocations> or <configuration>",
    )
