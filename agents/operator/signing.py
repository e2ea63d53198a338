"""Hands a signed document to the cluster, through a member on this machine."""

from pathlib import Path
from typing import Any

from rackbank.agents.local.client import ask
from rackbank.common.serialization import as_dict
from rackbank.hierarchy.signed.documents import Document
from rackbank.hierarchy.signed.publishing import COPIES


def publish(folder: Path, document: Document) -> dict[str, Any]:
    """The `version`, how many `copies` are on disk, and any `warnings`."""
    reply = ask(folder, "Publish", document=as_dict(document))
    copies, warnings = reply["copies"], reply.get("faults", [])
    if copies < COPIES:
        members = "one member" if copies == 1 else f"{copies} members"
        warnings.append(f"stored at only {members}, as no more could be reached")
    return {"version": document.version, "copies": copies, "warnings": warnings}
