"""Importing another scheduler's shares."""

from pathlib import Path

from rackbank.banking.policy.importing import SOURCE_BYTES_MAX, convert
from rackbank.common.aliases import Json, PathLike
from rackbank.topology.text.inputs import read_text


def import_policy(file: PathLike, *, match_users: bool = False) -> Json:
    """The policy for a file of YARN's fair or capacity scheduler, or of Slurm's accounts.

    The result has the policy's `text`, the `format` that the file was found to be in, `classes`
    with the `name` and `origin` of each, and `warnings` of what was not carried over. With
    `match_users`, classes also adopt their users' logins. No cluster is needed. Raises `BadInput`.
    """
    path = Path(file)
    imported = convert(read_text(path, SOURCE_BYTES_MAX), str(path), match_users=match_users)
    return {
        "format": imported.format,
        "text": imported.text,
        "classes": [{"name": name, "origin": origin} for name, origin in imported.origins.items()],
        "warnings": imported.warnings,
    }
