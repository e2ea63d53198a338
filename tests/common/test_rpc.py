"""The coroutine runner and the handler table, with steps that the tests complete themselves."""

import math

import pytest

from rackbank.common.rpc import CoroutineRunner, HandlerTable, Signal, Until


class Runner(CoroutineRunner):
    """A step is a dict of arguments for `add_pending`. Step ids count from 0."""

    def begin_step(self, step, resume):
        self.add_pending(resume, **step)


def waiting_for(yielded):
    """A runner whose one coroutine has yielded this, and the list that gets the result."""

    def coroutine():
        return (yield yielded)

    runner, results = Runner(), []
    runner.start(coroutine(), results.append)
    return runner, results


def test_results_of_concurrent_steps_keep_the_order_of_the_steps():
    runner, results = waiting_for([{}, {}])
    runner.complete(1, "second")
    assert results == []
    runner.complete(0, "first")
    assert results == [["first", "second"]]
    assert waiting_for([])[1] == [[]]


def test_until_resumes_once_when_enough_steps_have_finished():
    runner, results = waiting_for(Until([{}, {}, {}], lambda votes: len(votes) >= 2))
    for step_id in (2, 0, 1):
        runner.complete(step_id, "yes")
    assert results == [["yes", None, "yes"]]


def test_a_step_times_out_with_none_and_its_late_result_is_ignored():
    runner, results = waiting_for({"deadline": 5.0})
    runner.expire(4.9)
    assert (results, runner.wake_at) == ([], 5.0)
    runner.expire(5.0)
    runner.complete(0, "late")
    assert (results, runner.wake_at) == ([None], math.inf)


def test_a_signal_ends_a_wait_before_its_deadline():
    signal = Signal()
    runner, results = waiting_for({"deadline": 5.0, "signal": signal})
    signal.fire()
    assert (results, runner.wake_at, signal.waiters) == ([None], math.inf, {})


def test_a_handler_is_a_function_or_a_coroutine():
    def after_a_step(user, request):
        return user, request, (yield {})

    table = HandlerTable(int | float | str, {int | float: lambda _, n: n + 1, str: after_a_step})
    runner, replies = Runner(), []
    for request in ("text", 1, 1.5):
        runner.start(table.dispatch(request, "ann"), replies.append)
    runner.complete(0, "result")
    assert replies == [2, 2.5, ("ann", "text", "result")]


def test_a_table_must_handle_every_type_of_request():
    with pytest.raises(AssertionError, match="str"):
        HandlerTable(int | str, {int: abs})
