"""Converts the share tree of YARN or Slurm into a policy, for `rackbank policy import`.

`convert` detects the file's format. That format's reader builds a tree of `DraftClass` objects
under the scheduler's own names. `output.py` gives them valid class names and writes the TOML, which
is then parsed again so that only a valid policy is ever returned.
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
"""A Slurm dump takes about 100 bytes for a user, of which the policy keeps only the name."""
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
"""What gets copied along from a web page or a terminal: code fences, empty prompts and colours."""
_XML = re.compile(r"^[ \t]*+<[?!A-Za-z]", re.M)
_JSON = re.compile(r'^[ \t]*+(?:\[\s*+)?\{\s*+"', re.M)


@dataclass(frozen=True, slots=True)
class Imported:
    """The result of an import: the source's format, the policy's TOML text, and the warnings."""

    format: str
    text: str
    origins: dict[str, str]
    """For each class, the queue or account that it came from."""
    warnings: list[str]


def convert(text: str, source: str, *, match_users: bool = False) -> Imported:
    """`source` names the file. With `match_users`, each class also adopts its users' logins."""
    diagnostics = ImportRemarks(source)
    if text.count("\n") > LINES_MAX:
        raise diagnostics.fault(
            LINES_MAX + 1, f"more lines than the limit of {LINES_MAX:,}; drop some"
        )
    kind, root = _read(_PASTED.sub("", text), diagnostics)
    classes = name_classes(root, diagnostics)
    matched = matched_users(classes, diagnostics) if match_users else {}
    policy = policy_text(_TITLES[kind], classes, matched, diagnostics)
    if len(policy.encode()) > FILE_BYTES_MAX:
        raise BadInput(
            f"{source}: its policy would be larger than the limit of {FILE_BYTES_MAX >> 20}M; "
            "import a file that lists fewer users"
        )
    parse_policy(policy, f"the policy for {source}")
    origins = {name: draft.origin for name, draft in classes.items()}
    return Imported(kind, policy, origins, diagnostics.warnings())


def _read(text: str, diagnostics: ImportRemarks) -> tuple[str, Draft]:
    detected, start = first_form(text, (_XML, _JSON, properties.LINE, dump.START, listing.HEADER))
    if detected is None:
        raise BadInput(
            f"{diagnostics.source}: no line names a queue or an account; give YARN's "
            "fair-scheduler.xml or capacity-scheduler.xml, or what `sacctmgr dump` or "
            f"`{listing.COMMAND}` writes"
        )
    if detected is dump.START:
        return "slurm-accounts", accounts.build(dump.read(text, diagnostics), diagnostics)
    if detected is properties.LINE:
        return "yarn-capacity", capacity.read(properties.from_lines(text), diagnostics)
    text = blank_above(text, start)
    if detected is listing.HEADER:
        return "slurm-accounts", accounts.build(listing.read(text, diagnostics), diagnostics)
    if detected is _JSON:
        return "yarn-capacity", capacity.read(properties.from_json(text, diagnostics), diagnostics)
    outer = load_xml(text, diagnostics, "allocations", "configuration", elements_max=ELEMENTS_MAX)
    if outer.is_a("allocations"):
        return "yarn-fair", fair.read(outer, diagnostics)
    if outer.is_a("configuration"):
        return "yarn-capacity", capacity.read(properties.from_xml(outer, diagnostics), diagnostics)
    raise diagnostics.fault(
        outer.line,
        f"the outermost element is {quoted(outer.tag)}; give a file of YARN's that starts with "
        "<allocations> or <configuration>",
    )
