"""Converts the share tree of YARN or Slurm into a policy, for `rackbank policy import`.

`convert` detects the file's format. That format's reader builds a tree of `DraftClass` objects
under the scheduler's own names. `draft.py` gives them valid class names and writes the TOML, which
is then parsed again so that only a valid policy is ever returned.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from rackbank.common.errors import BadInput, quoted
from rackbank.common.structured import load_xml
from rackbank.common.text import FILE_BYTES_MAX, blank_lines_before, detect_format
from rackbank.policy.file import parse_policy
from rackbank.policy.importing import draft, hadoop_properties, sacctmgr, yarn_capacity, yarn_fair
from rackbank.policy.importing.draft import DraftBuilder, DraftClass
from rackbank.policy.importing.hadoop_properties import PROPERTY_LINE

SOURCE_BYTES_MAX = 16 * 1024 * 1024
"""A Slurm dump takes about 100 bytes for a user, of which the policy keeps little but the name."""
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
class ImportedPolicy:
    """The result of an import: the source's format, the policy's TOML text, and the warnings."""

    format: str
    text: str
    origins: dict[str, str]
    """For each class, the queue or account that it came from."""
    warnings: list[str]


def convert(text: str, source: str, *, match_users: bool = False) -> ImportedPolicy:
    """`source` names the file. With `match_users`, each class also adopts its users' logins."""
    builder = DraftBuilder(source)
    if text.count("\n") > LINES_MAX:
        raise builder.error(LINES_MAX + 1, f"more lines than the limit of {LINES_MAX:,}; drop some")
    kind, root = _read(_PASTED.sub("", text), builder)
    classes = draft.name_classes(root, builder)
    matched = draft.matched_users(classes, builder) if match_users else None
    policy = draft.policy_text(_TITLES[kind], root, classes, matched, builder)
    if len(policy.encode()) > FILE_BYTES_MAX:
        problem = f"its policy would be larger than the limit of {FILE_BYTES_MAX >> 20}M"
        raise BadInput(f"{source}: {problem}; import a file that lists fewer users")
    parse_policy(policy, f"the policy for {source}")
    origins = {name: each.origin for name, each in classes.items()}
    return ImportedPolicy(kind, policy, origins, builder.warnings())


def _capacity(
    properties: Iterable[hadoop_properties.HadoopProperty], builder: DraftBuilder
) -> tuple[str, DraftClass]:
    return "yarn-capacity", yarn_capacity.read_queues(properties, builder)


def _read(text: str, builder: DraftBuilder) -> tuple[str, DraftClass]:
    text, half_life = sacctmgr.take_half_life(text, builder)
    detected, start = detect_format(
        text, (_XML, _JSON, PROPERTY_LINE, sacctmgr.DUMP_ENTRY, sacctmgr.TABLE_HEADER)
    )
    if detected is None:
        raise BadInput(
            f"{builder.source}: no line names a queue or an account; give YARN's "
            "fair-scheduler.xml or capacity-scheduler.xml, or what `sacctmgr dump` or "
            f"`{sacctmgr.TABLE_COMMAND}` writes"
        )
    if detected is sacctmgr.DUMP_ENTRY:
        return "slurm-accounts", sacctmgr.read_dump(text, half_life, builder)
    if detected is PROPERTY_LINE:
        return _capacity(hadoop_properties.from_lines(text, builder), builder)
    text = blank_lines_before(text, start)
    if detected is sacctmgr.TABLE_HEADER:
        return "slurm-accounts", sacctmgr.read_table(text, half_life, builder)
    if detected is _JSON:
        return _capacity(hadoop_properties.from_json(text, builder), builder)
    outer = load_xml(text, builder, "allocations", "configuration", elements_max=ELEMENTS_MAX)
    if outer.has_tag("allocations"):
        return "yarn-fair", yarn_fair.read_xml(outer, builder)
    if outer.has_tag("configuration"):
        return _capacity(hadoop_properties.from_xml(outer, builder), builder)
    remedy = "give a file of YARN's that starts with <allocations> or <configuration>"
    raise builder.error(outer.line, f"the outermost element is {quoted(outer.tag)}; {remedy}")
