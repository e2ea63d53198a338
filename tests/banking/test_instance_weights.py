"""The weights of users' logins, on a kernel that rounds them, under both of its rules."""

import random

import pytest

from rackbank.banking.adoption.reuse import ReusingPlanner
from rackbank.banking.adoption.units import CgroupState, UnitDemand
from rackbank.banking.water_filling import water_fill
from rackbank.banking.weights import Controls

ROOT = "/user.slice/user-0.slice"


class Server:
    """Users are numbered. `threads` says how many each runs, and root has the number 0."""

    def __init__(self, cpus, threads, per_thread=False):
        self.cpus, self.threads, self.per_thread = cpus, {0: 0} | threads, per_thread
        self.planner, self.now = ReusingPlanner("/", None, cpus, 100, (1, 10_000)), 0.0
        self.states = {"/user.slice": CgroupState(100)}

    def state(self, user):
        return self.states.setdefault(f"/user.slice/user-{user}.slice", CgroupState(100))

    def effective(self, user):
        spread = min(self.threads[user], self.cpus)
        shares = (self.state(user).weight or 100) * 10.24
        return spread * (shares if self.per_thread else max(2, shares // max(spread, 1)))

    def usage(self):
        bids = [(self.effective(u) or 1, 0, min(n, self.cpus)) for u, n in self.threads.items()]
        return dict(zip(self.threads, water_fill(self.cpus, bids), strict=True))

    def step(self, shares):
        """Returns the paths that were written."""
        work, self.now = [], self.now + 0.5
        for user, usage in self.usage().items():
            demand, path = min(self.threads[user], self.cpus), f"/user.slice/user-{user}.slice"
            work.append(
                UnitDemand(path, f"u{user}" if user else None, demand, usage, demand, user > 0)
            )
        weights = {f"u{user}": share / sum(shares.values()) for user, share in shares.items()}
        controls = Controls(weights, {}, {}, dict.fromkeys(weights, 1.0) if self.per_thread else {})
        plan = self.planner.plan(self.now, controls, self.cpus, work, self.states)
        for path, weight in plan.weights.items():
            self.states[path].weight = weight
        return set(plan.weights)

    def worst_error(self, shares):
        usage, per_share = self.usage(), self.cpus / sum(shares.values())
        return max(abs(usage[user] / (share * per_share) - 1) for user, share in shares.items())

    def new_threads_part(self):
        """The part of a CPU that one thread of the default weight would get."""
        return 1024 / (1024 + sum(map(self.effective, self.threads)) / self.cpus)


def labs(*sizes):
    """Users' shares, in labs of 60, 30 and 10."""
    each = [
        share / size for share, size in zip((60, 30, 10), sizes, strict=True) for _ in range(size)
    ]
    return dict(enumerate(each, 1))


both_rules = pytest.mark.parametrize("per_thread", [False, True])


@both_rules
@pytest.mark.parametrize(
    ("cpus", "threads", "shares"),
    [
        (128, 200, {1: 68, 2: 30, 3: 2}),
        (128, 16, labs(10, 10, 10)),
        (8, 8, labs(2, 8, 20)),
        (8, 1, labs(100, 100, 100)),
        (8, 1, labs(10, 10, 280)),
        (64, 4, labs(20, 80, 200)),
    ],
)
def test_each_user_gets_their_due_and_a_newcomer_no_less_than_before(
    cpus, threads, shares, per_thread
):
    server = Server(cpus, dict.fromkeys(shares, threads), per_thread)
    before = server.new_threads_part()
    assert ROOT not in server.step(shares)
    assert server.worst_error(shares) < 0.05
    assert server.new_threads_part() > 0.95 * min(before, 0.8)
    assert not any(server.step(shares) for _ in range(10))


def test_a_change_that_is_small_for_the_node_but_not_for_the_user_is_written_and_noise_is_not():
    shares, rng = labs(40, 40, 40), random.Random(1)
    server = Server(8, dict.fromkeys(shares, 1))
    server.step(shares)
    for _ in range(10):
        assert not server.step(
            {u: share * rng.uniform(0.995, 1.005) for u, share in shares.items()}
        )
    shares[1] *= 1.1
    assert set().union(*(server.step(shares) for _ in range(3))) == {"/user.slice/user-1.slice"}
    assert server.worst_error(shares) < 0.03


@both_rules
def test_a_newcomer_beside_a_hog_has_most_of_a_cpu_before_and_after_adoption(per_thread):
    server = Server(8, {1: 200}, per_thread)
    server.step({1: 1})
    assert server.new_threads_part() > 0.75
    server.threads[2] = 1
    server.step({1: 1, 2: 1})
    assert server.effective(2) > 3 * server.effective(1) / 8


def test_users_who_do_next_to_nothing_are_not_written_whatever_their_class_weight():
    server = Server(8, {1: 8, 2: 8} | dict.fromkeys(range(3, 100), 0.01))
    assert len(server.step({1: 3, 2: 1} | dict.fromkeys(range(3, 100), 50))) == 2
    assert (server.state(1).weight, server.state(2).weight) == (150, 50)


def test_weights_are_not_scaled_up_while_root_wants_many_cpus():
    server = Server(128, dict.fromkeys([0, 1, 2, 3], 200))
    server.step({1: 68, 2: 30, 3: 2})
    assert server.usage()[0] > 0.22 * 128


def test_a_user_whose_demand_creeps_up_is_weighed_as_soon_as_it_counts():
    shares = labs(10, 10, 10)
    server = Server(1, dict.fromkeys(shares, 1) | {1: 0.015})
    server.step(shares)
    server.threads[1] = 0.025
    assert "/user.slice/user-1.slice" in server.step(shares)
