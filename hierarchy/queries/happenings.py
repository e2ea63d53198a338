"""`events`, and the words for what the operator has changed."""

import contextlib
from dataclasses import asdict
from datetime import datetime

from rackbank.banking.policy.changes import changes_between, in_words
from rackbank.banking.policy.tree import Policy
from rackbank.hierarchy.context import Context
from rackbank.hierarchy.errands import SILENCE_PERIODS, Call, Errand
from rackbank.hierarchy.journal import KEPT_MAX, in_order
from rackbank.hierarchy.signed.documents import Document
from rackbank.hierarchy.signed.mode import Modes
from rackbank.hierarchy.signed.shelf import Shelf, open_document
from rackbank.hierarchy.wire.local import GetEvents, Result
from rackbank.hierarchy.wire.requests import HAPPENING_CHARS_MAX, Happening, Tell, Told
from rackbank.topology.hostlist import compress_hostlist
from rackbank.topology.text.inputs import listed


def events(context: Context, request: GetEvents) -> Errand[Result]:
    """The root's, or in its absence a successor's, with this member's own."""
    limit, shelf = min(request.limit, 2 * KEPT_MAX), context.shelf
    known, is_whole = set(context.journal.entries), False
    for address in context.posts.addresses(0):
        (reply,) = yield [Call(address, Tell(latest=limit), SILENCE_PERIODS * context.period_s)]
        if isinstance(reply, Told):
            known, is_whole = known.union(reply.happenings), True
            break
    # The documents themselves say who signed them, even if no journal does.
    noted = {(each.kind, each.subject, each.time) for each in known}
    signed = (_signing(each, _as_it_stands(each, shelf)) for each in shelf)
    known.update(each for each in signed if (each.kind, each.subject, each.time) not in noted)
    ordered = in_order(sorted(known, key=lambda each: (len(each.subject), each.subject, each.kind)))
    recent = [asdict(each) for each in ordered if each.time >= request.since]
    return Result({"events": recent[max(0, len(recent) - limit) :], "whole": is_whole})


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


def _as_it_stands(document: Document, shelf: Shelf) -> str:
    return _modes_in_words(None, shelf.modes) if document.kind == "mode" else ""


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
