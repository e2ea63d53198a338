"""What the operator has signed, in words, for `rackbank events`."""

import contextlib
from datetime import datetime

from rackbank.banking.policy.changes import changes_between, in_words
from rackbank.banking.policy.tree import Policy
from rackbank.hierarchy.signed.documents import Document
from rackbank.hierarchy.signed.mode import Modes
from rackbank.hierarchy.signed.shelf import Shelf, open_document
from rackbank.hierarchy.wire.requests import HAPPENING_CHARS_MAX, Happening
from rackbank.topology.hostlist import compress_hostlist
from rackbank.topology.text.inputs import listed


def signing_of(document: Document, before: Shelf) -> Happening:
    """For a document that is about to be put in force."""
    match after := open_document(before.authority, document):
        case Policy():
            detail = listed([in_words(each) for each in changes_between(before.policy, after)])
        case Modes():
            detail = _modes_in_words(before.modes, after)
        case _:
            detail = ""
    return _signing(document, detail)


def signings_on(shelf: Shelf) -> list[Happening]:
    """For the documents that are held. What each changed is no longer known."""
    modes = _modes_in_words(None, shelf.modes)
    return [_signing(each, modes if each.kind == "mode" else "") for each in shelf]


def _signing(document: Document, detail: str) -> Happening:
    time = 0.0
    with contextlib.suppress(ValueError, OverflowError):
        time = min(max(0.0, datetime.fromisoformat(document.signed_at).timestamp()), 2e11)
    kind = document.kind if document.kind in ("policy", "mode") else "keys"
    title = document.title.replace("operator", "operator key").replace("keyring", "cluster keys")
    text = f"{title}: {detail}" if detail else title
    return Happening(time, kind, title, document.author, text[:HAPPENING_CHARS_MAX])


def _modes_in_words(before: Modes | None, after: Modes) -> str:
    said = []
    if not before or (before.usual, before.exceptions) != (after.usual, after.exceptions):
        said += [after.usual, *(f"{mode} on {names}" for mode, names in after.hostlists().items())]
    was = before.drained if before else frozenset[str]()
    for verb, names in (("drained", after.drained - was), ("undrained", was - after.drained)):
        said += [f"{verb} {compress_hostlist(names)}"] if names else []
    return "; ".join(said)
