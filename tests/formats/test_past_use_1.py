"""Format 1 of the ledger of past use, as a root stored it."""

from pytest import approx  # noqa: PT013

from rackbank.agents.state_folder import StateFolder
from rackbank.banking.ledger import PastUseLedger
from rackbank.banking.past_use import PastUse
from rackbank.policy.file import parse_policy
from tests.formats.frozen import unpack_frozen

POLICY = 'half_life = "7d"\nclasses."{user}" = { max = 2, max_over = "1h" }'


def test_its_usage_and_buckets_are_read(tmp_path):
    unpack_frozen("past-use-1.json", tmp_path)
    state = StateFolder(tmp_path, "any")
    stored, ledger = state.load_ledger(), PastUseLedger()
    state.close()
    ledger.merge(stored.rows, 0.0)
    tree, past = parse_policy(POLICY, "test").with_instances(["ana", "bo"]), PastUse(ledger)
    assert stored.saved_at == 1_800_014_400
    assert past.allowances(tree, 16) == approx({"ana": 3600, "bo": 7200})
    assert past.factors(tree, 16, {"ana": 16, "bo": 16}) == approx(
        {"ana": 2 ** (1 - 16 / 9), "bo": 2 ** (1 - 2 / 9)}
    )
