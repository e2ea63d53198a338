"""Decides when an episode begins and ends, and so when users are told.

An episode is a stretch of time in which one class is held back, or in which one user's processes in
a class are killed for memory. It has begun once the cluster's events say so. This module only reads
those events, so a new root knows all that its predecessor told.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from rackbank.hierarchy.wire.requests import ClusterEvent, NoticeDetails

EPISODES_MAX = 2000
"""The most episodes that may be open. No more begin until some have ended."""
QUIET_PERIODS_MIN = 10
QUIET_S = 600.0
"""An episode of kills ends after this long without one. Any other ends after the policy's `after`
without being held back, or after this long if that is less."""
RECENT_S = 3600.0
"""Each episode that a class has ended within this long doubles the wait, up to this long too."""

_Key = tuple[str, bool, int | None]


@dataclass(frozen=True, slots=True)
class EpisodeChange:
    """The beginning or the end of an episode, of which users have yet to be told."""

    service_class: str
    details: NoticeDetails
    previous: ClusterEvent | None = None
    """The last beginning or end for the same class and cause."""


@dataclass(slots=True)
class _Episodes:
    """The state of one class's episodes of being held back, or of one user's kills there."""

    active_at: float
    latest: ClusterEvent | None = None
    held_s: float = 0.0
    """Rises while the class is held back and falls while it isn't, so a brief gap costs little."""
    ends: list[float] = field(default_factory=list)
    kill: ClusterEvent | None = None
    untold_kills: int = 0

    @property
    def told(self) -> NoticeDetails | None:
        """The notice that began the open episode, if there is one."""
        details = self.latest and self.latest.notice
        return details if details and details.state == "began" else None


class EpisodeTracker:
    """The root's record of open and recent episodes, from which it finds the notices due."""

    def __init__(self, now: float, period_s: float) -> None:
        self._now, self._period_s = now, period_s
        self._by_key: dict[_Key, _Episodes] = {}
        self._held: Mapping[str, str] = {}

    def learn(self, events: Iterable[ClusterEvent]) -> None:
        """Takes in new events, the oldest first."""
        for event in events:
            if not (details := event.notice):
                continue
            episodes = self._episodes(event.episode_key)
            latest = episodes.latest
            if details.state == "killed":
                if not (latest and latest.notice and event.time <= latest.notice.kills_until):
                    episodes.untold_kills += details.kills
                    episodes.kill = max(event, episodes.kill or event, key=lambda e: e.time)
                    episodes.active_at = self._now
            elif event == latest:
                episodes.latest = event  # A later revision.
            elif latest is None or event.time > latest.time:
                episodes.latest, episodes.held_s, episodes.active_at = event, 0.0, self._now
                episodes.untold_kills = max(0, episodes.untold_kills - details.kills)
                if episodes.kill and episodes.kill.time <= details.kills_until:
                    episodes.kill, episodes.untold_kills = None, 0
                if details.state == "ended":
                    episodes.ends.append(event.time)

    def observe(self, now: float, held: Mapping[str, str]) -> None:
        """Takes in which leaves are held back now, each with the reason."""
        elapsed_s, self._now, self._held = now - self._now, now, held
        for name in held:
            self._episodes((name, False, None)).active_at = now
        for (name, _, _), episodes in self._by_key.items():
            step_s = elapsed_s if name in held else -elapsed_s
            episodes.held_s = max(0.0, episodes.held_s + step_s)

    def changes(self, wall_now: float, after_s: float, members: int) -> list[EpisodeChange]:
        """What is due, kills first. It stays due until `learn` has been given its event.

        A change waits until the one before it has been sent, so that users hear them in order.
        """
        self._forget(wall_now)
        due = [*self._endings(after_s, members)]
        room = EPISODES_MAX - sum(each.told is not None for each in self._by_key.values())
        due += [*self._beginnings(after_s, members)][: max(0, room)]
        due = [each for each in due if not _is_unsent(each.previous, wall_now)]
        return sorted(due, key=lambda change: change.details.reason != "memory")

    def unsent(self, wall_now: float) -> list[ClusterEvent]:
        """The recent notices that were recorded, and that some channel has yet to take."""
        latest = (each.latest for each in self._by_key.values())
        return [event for event in latest if event and _is_unsent(event, wall_now)]

    def open_episodes(self) -> list[EpisodeChange]:
        """The end of every episode that is open, for when notices have been turned off."""
        return [_ending(key[0], each) for key, each in self._by_key.items() if each.told]

    def _episodes(self, key: _Key) -> _Episodes:
        return self._by_key.get(key) or self._by_key.setdefault(key, _Episodes(self._now))

    def _beginnings(self, after_s: float, members: int) -> Iterator[EpisodeChange]:
        for (name, is_memory, _), each in self._by_key.items():
            if each.told:
                continue
            if each.kill and each.kill.notice:
                kills = replace(each.kill.notice, kills=each.untold_kills, node=each.kill.by)
                details = replace(kills, state="began", kills_until=each.kill.time, members=members)
                yield EpisodeChange(name, details, each.latest)
            elif not is_memory and name in self._held and each.held_s >= after_s:
                details = NoticeDetails(self._held[name], "began", members=members)
                yield EpisodeChange(name, details, each.latest)

    def _endings(self, after_s: float, members: int) -> Iterator[EpisodeChange]:
        shortest_s = max(min(after_s, QUIET_S), QUIET_PERIODS_MIN * self._period_s)
        for (name, is_memory, _), each in self._by_key.items():
            if not each.told:
                continue
            quiet_s = min(shortest_s * 2 ** min(len(each.ends), 20), RECENT_S)
            if is_memory:
                quiet_s = QUIET_S
            elif 2 * members <= each.told.members:  # The work may go on beyond a partition.
                quiet_s = max(quiet_s, QUIET_S)
            if self._now - each.active_at >= quiet_s:
                yield _ending(name, each)

    def _forget(self, wall_now: float) -> None:
        for key, each in list(self._by_key.items()):
            each.ends = [time for time in each.ends if wall_now - time < RECENT_S]
            if each.kill and not each.told and wall_now - each.kill.time > RECENT_S:
                each.kill, each.untold_kills = None, 0  # It is from before notices were on.
            is_active = each.held_s or each.active_at == self._now
            if not (each.told or each.ends or each.kill or is_active):
                del self._by_key[key]


def _is_unsent(event: ClusterEvent | None, wall_now: float) -> bool:
    return bool(
        event and event.notice and event.notice.senders and wall_now - event.time < RECENT_S
    )


def _ending(name: str, episodes: _Episodes) -> EpisodeChange:
    assert episodes.told
    until = max(episodes.told.kills_until, episodes.kill.time if episodes.kill else -math.inf)
    details = replace(episodes.told, state="ended", kills=episodes.untold_kills, kills_until=until)
    return EpisodeChange(name, details, episodes.latest)
