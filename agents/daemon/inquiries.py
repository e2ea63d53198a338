"""Answers what only this machine can tell, for whichever member asks."""

import json
from collections.abc import Callable

from rackbank.agents.adoption.plan import plan_here
from rackbank.agents.adoption.survey import Surveyor
from rackbank.banking.policy.file import parse_policy
from rackbank.hierarchy.signed.shelf import Shelf
from rackbank.hierarchy.wire.requests import Findings, Inquire, Problem
from rackbank.topology.text.inputs import RackbankError


class Inquiries:
    def __init__(self, shelf: Shelf, surveyor: Callable[[], Surveyor] | str) -> None:
        """In place of a way to survey the machine, it may be given why this agent doesn't adopt."""
        self._shelf, self._surveyor = shelf, surveyor

    def answer(self, inquiry: Inquire) -> Findings | Problem:
        """It blocks."""
        if inquiry.topic != "adoption":
            return Problem("its release doesn't know that question; upgrade it")
        if isinstance(self._surveyor, str):
            return Problem(f"it adopts nothing, as {self._surveyor}")
        try:
            policy = (
                parse_policy(inquiry.text, "the policy") if inquiry.text else self._shelf.policy
            )
            return Findings(json.dumps(plan_here(policy, self._surveyor())))
        except (RackbankError, OSError) as error:
            return Problem(str(error))
