"""Events."""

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
    """The cluster event for a document that is about to be put in force, with what it changes."""
    match after := open_document(before.authority, document):
        case Policy():
            detail = listed([in_words(each) for each in changes_between(before.policy, after)])
        case Modes():
            detail = _describe_modes(before.modes, after)
        case _:
            detail = ""
    return _event_for(document, detail)


def signings_on(documents: Shelf) -> list[Happening]:
    """A cluster event for each document that is held. What each changed is no longer known."""
    modes = _describe_modes(None, documents.modes)
    return [_event_for(each, modes if each.kind == "mode" else "") for each in documents]


def _event_for(document: Document, detail: str) -> Happening:
    time = 0.0
    with contextlib.suppress(ValueError, OverflowError):
        time = min(max(0.0, datetime.fromisoformat(document.signed_at).timestamp()), 2e11)
    kind = document.kind if document.kind in ("policy", "mode") else "keys"
    title = document.title.replace("operator", "operator key").replace("keyring", "cluster keys")
    text = f"{title}: {detail}" if detail else title
    return Happening(time, kind, title, document.author, text[:HAPPENING_CHARS_MAX])


def _describe_modes(before: Modes | None, after: Modes) -> str:
    phrases = []
    if not before or (before.usual, before.exceptions) != (after.usual, after.exceptions):
        phrases += [
            after.usual,
            *(f"{mode} on {names}" for mode, names in after.hostlists().items()),
        ]
    was = before.drained if before else frozenset[str]()
    for verb, names in (("drained", after.drained - was), ("undrained", was - after.drained)):
        phrases += [f"{verb} {compress_hostlist(names)}"] if names else []
    return "; ".join(phrases)
