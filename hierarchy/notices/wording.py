"""Chooses who is told of an episode, and writes what they are told."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rackbank.banking.past_use import ShareFactor
from rackbank.banking.past_use_text import rough_duration
from rackbank.common.errors import listed
from rackbank.common.sizes import format_size
from rackbank.common.times import exact_duration
from rackbank.hierarchy.notices.episodes import QUIET_S, EpisodeChange
from rackbank.hierarchy.notices.messages import Notice
from rackbank.hierarchy.queries.users import WorkOnNode, busiest_programs, by_user
from rackbank.hierarchy.wire.requests import RECIPIENTS_MAX, DomainTotals
from rackbank.policy.classes import Policy, ServiceClass, ancestry
from rackbank.policy.owners import USER, encode_part

USAGE_PART_MIN = 0.02
"""In a class that users share, one who has less of its usage than this isn't told."""
_CAUSES = {"max": "a max", "past_use": "past use"}


@dataclass(frozen=True, slots=True)
class _Recipient:
    """A user who is to be told, with their processes in the class."""

    name: str = ""
    uid: int | None = None
    work: Sequence[WorkOnNode] = ()


@dataclass(frozen=True)
class NoticeWriter:
    """Words one batch of notices, from the cluster's totals and the nodes' processes."""

    _policy: Policy
    _totals: DomainTotals
    _work: Sequence[WorkOnNode]

    def notices(self, change: EpisodeChange) -> list[Notice]:
        """One for each user who is to be told. The end goes to those who heard of the beginning."""
        name, details = change.service_class, change.details
        if details.state == "ended":
            if details.reason == "memory" and not details.kills:
                return []  # The first notice said all that there is to say.
            text = _ending_text(change)
            told = details.told or [("", None)]
            return [Notice(*user, name, details.reason, details.state, text) for user in told]
        recipients = self._recipients(change) or [_Recipient()]
        if details.told:  # The notice is recorded, and who has work may have changed since.
            found = {(each.name, each.uid): each for each in recipients}
            recipients = [found.get(user) or _Recipient(*user) for user in details.told]
        write = self._about_kill if details.reason == "memory" else self._about_cpu
        blank = Notice("", None, name, details.reason, details.state, "")
        return [write(change, replace(blank, user=r.name, uid=r.uid), r) for r in recipients]

    def _recipients(self, change: EpisodeChange) -> list[_Recipient]:
        """The user whose instance the class is, or else the users who did the class's work."""
        name, uid = change.service_class, change.details.uid
        work = [
            (node, row)
            for node, row in self._work
            if row.uid is not None and name in ancestry(row.service_class or "")
        ]
        users = [
            _Recipient(max(row.name for _, row in rows), rows[0][1].uid, rows)
            for rows in by_user(work).values()
        ]
        if owner := self._owner(name, users):
            return [owner]
        if uid is not None:
            return [next((each for each in users if each.uid == uid), _Recipient(uid=uid))]
        if change.details.node:
            there = [each for each in users if change.details.node in dict(each.work)]
            return heapq.nlargest(RECIPIENTS_MAX, there, key=_memory_of)
        least = USAGE_PART_MIN * sum(map(_usage_of, users))
        busy = [each for each in users if _usage_of(each) > least]
        return heapq.nlargest(RECIPIENTS_MAX, busy, key=_usage_of)

    def _owner(self, name: str, users: list[_Recipient]) -> _Recipient | None:
        instance = self._policy.find(name)
        if not (instance and (owner := instance.owners.get(USER))):
            return None
        depth = (instance.template or "").split("/").index(USER) + 1
        if self._lists_users("/".join(name.split("/")[:depth])):
            return None
        part = name.split("/")[depth - 1]
        for each in users:
            if part.removesuffix("~") in (encode_part(each.name), f"uid~{each.uid}"):
                return each
        if part.startswith("uid~") and part[4:].isdecimal():
            return _Recipient(uid=int(part[4:]))
        is_made_up = "~" in part.removesuffix("~")
        return None if is_made_up or not owner.isprintable() else _Recipient(owner)

    def _lists_users(self, name: str) -> bool:
        """Whether a class is an exception that says who is in it. Its name may then be nobody's."""
        templates = self._policy.templates
        if not (templates and (resolved := templates.resolve(name))):
            return False
        own = [templates.tables[each] for each in resolved.tables if not each.endswith(USER)]
        return any(keys.get(key) for keys in own for key in ("match", "users", "groups"))

    def _about_kill(self, change: EpisodeChange, blank: Notice, _: _Recipient) -> Notice:
        details, name = change.details, change.service_class
        # In a class that users share, the process may have been someone else's.
        is_theirs = details.uid is not None or self._owner(name, [])
        command = details.command if is_theirs else None
        what = "a process" if details.kills == 1 else f"{details.kills:,} processes"
        text = (
            f"The kernel killed {what}{f' ({command})' if command else ''} in class {name} on "
            f"{change.details.node}, because the class reached its memory limit of "
            f"{format_size(details.limit_bytes)} on that node. The limit stays, so use less memory "
            "at a time. Any further kills are summed up in one notice, once there has been none "
            f"for {rough_duration(QUIET_S)}."
        )
        commands = ((command, 1, None),) if command else ()
        return replace(blank, text=text, commands=commands, nodes=(change.details.node or "",))

    def _about_cpu(self, change: EpisodeChange, blank: Notice, recipient: _Recipient) -> Notice:
        name, totals = change.service_class, self._totals
        usage, demand = totals.usage.get(name, 0.0), totals.demand.get(name, 0.0)
        why, end, ends_in_s = (self._max if blank.reason == "max" else self._past_use)(name)
        sentences = [
            f"Your work in class {name} is being slowed down, because {why}.",
            f"It gets {usage:,.2f} CPUs, and could use about {demand:,.2f}.",
        ]
        busiest = sorted(recipient.work, key=lambda each: -each[1].usage)
        nodes = tuple(dict.fromkeys(node for node, row in busiest if row.usage))
        if programs := busiest_programs(busiest):
            names = ", ".join(
                f"{command} ({f'{count:,} processes, ' if count > 1 else ''}{cpus:,.2f} CPUs)"
                for command, count, cpus in programs
            )
            sentences.append(f"Your busiest commands, on {listed(nodes)}: {names}.")
        sentences += [end, f"Nothing has been stopped. For more, run: rackbank explain {name}"]
        text = " ".join(sentences)
        return replace(blank, text=text, commands=(*programs,), nodes=nodes, ends_in_s=ends_in_s)

    def _max(self, name: str) -> tuple[str, str, float | None]:
        """The cause, a sentence on the end, and the seconds until then if they are known."""
        capped = [each for each in self._policy.lineage(name) if each.max]
        if not capped:
            return "of a max", "This ends when it needs less than that.", None
        tightest = max(capped, key=self._fullness)
        cpus = f"{tightest.cap(self._totals.capacity):,.2f} CPUs"
        whose = "the class" if tightest.name == name else f"all of {tightest.name}"
        end = f"This ends when {whose} needs less than that."
        if not tightest.max_over:
            return f"{whose} may use at most {cpus} across the cluster", end, None
        window = exact_duration(tightest.max_over)
        why = f"{whose} has used up its allowance, an average of {cpus} over {window}"
        return why, f"{end} The allowance is full again after {window} of no use.", None

    def _fullness(self, capped: ServiceClass) -> float:
        """A class's usage over its limit, which is highest for the `max` that binds."""
        totals = self._totals
        usage = sum(cpus for leaf, cpus in totals.usage.items() if capped.name in ancestry(leaf))
        limit = capped.cap(totals.capacity) + totals.allowances.get(capped.name, 0.0)
        return usage / limit if limit else 1.0

    def _past_use(self, name: str) -> tuple[str, str, float | None]:
        known = self._totals.past_use
        factors = {each: ShareFactor(*known.get(each, (1.0, 0.0, 1.0))) for each in ancestry(name)}
        lowest = min(factors, key=lambda each: factors[each].effect)
        _, seconds, effect = factors[lowest]
        whose = "the class" if lowest == name else lowest
        why = f"{whose} has used much CPU lately, and so has {effect:.0%} of its usual share"
        if not seconds:
            return why, "This ends as that use fades, or when others need less.", None
        end = f"This ends in about {rough_duration(seconds)}, or sooner if others need less."
        return why, end, round(seconds)


def event_text(change: EpisodeChange, notices: Sequence[Notice]) -> str:
    """The line for `rackbank events`. Anyone may read it, so it names no command."""
    name, details = change.service_class, change.details
    if details.reason == "memory":
        what = (
            "lost a process to" if details.state == "began" else "has stopped losing processes to"
        )
        text = f"{name} {what} its node_memory_max"
    else:
        what = "is" if details.state == "began" else "is no longer"
        text = f"{name} {what} held back by {_CAUSES.get(details.reason, details.reason)}"
    users = [
        each.user or f"uid {each.uid}" for each in notices if each.user or each.uid is not None
    ]
    return f"{text}; notice to {listed(users)}" if users else text


def _ending_text(change: EpisodeChange) -> str:
    name, kills = change.service_class, change.details.kills
    if change.details.reason != "memory":
        return f"Your work in class {name} is no longer being slowed down."
    return (
        f"After the last notice, the kernel killed {kills:,} more process{'es' * (kills > 1)} in "
        f"class {name} for memory. It has killed none for {rough_duration(QUIET_S)}."
    )


def _usage_of(user: _Recipient) -> float:
    return sum(row.usage for _, row in user.work)


def _memory_of(user: _Recipient) -> int:
    return sum(row.memory for _, row in user.work)
