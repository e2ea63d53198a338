"""The choices that the simulator's baselines make otherwise."""

from typing import NamedTuple

from rackbank.scheduling.jobs.late import Rule, longest_time_to_end
from rackbank.scheduling.staging.planning import CacheChoice, least_popular


class Methods(NamedTuple):
    choose_cache: CacheChoice = least_popular
    choose_backups: Rule = longest_time_to_end


USUAL = Methods()
