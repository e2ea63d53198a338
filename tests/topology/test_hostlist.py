"""Expanding and compressing Slurm hostlists."""

import hostlist as peer
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rackbank.common.errors import BadInput
from rackbank.topology.hostlist import compress_hostlist, count_hostlist, expand_hostlist


@pytest.mark.parametrize(
    ("hostlist", "names"),
    [
        ("n1", "n1"),
        ("", ""),
        ("n[08-10]", "n08 n09 n10"),
        ("n[8-10]", "n8 n9 n10"),
        ("n[008-11]", "n008 n009 n010 n011"),
        ("a, b\tc\n,,a", "a b c a"),
        ("r[1-2]n[01-02],x[7,9-10]-ib", "r1n01 r1n02 r2n01 r2n02 x7-ib x9-ib x10-ib"),
    ],
)
def test_hostlists_expand_in_order(hostlist, names):
    assert expand_hostlist(hostlist) == names.split()


@pytest.mark.parametrize(
    ("hostlist", "cause"),
    [
        ("n[1-3", "unmatched bracket"),
        ("n1-3]", "unmatched bracket"),
        ("n[[1]]", "unmatched bracket"),
        ("n[3-1]", "bad range"),
        ("n[a-c]", "bad range"),
        ("n[]", "bad range"),
        ("n[-1]", "bad range"),
        ("n[1-999999999999]", "more than 1,000,000"),
        ("a[1-999]b[1-999]c[1-999]", "more than 1,000,000"),
    ],
)
def test_bad_hostlists_are_refused(hostlist, cause):
    with pytest.raises(BadInput, match=cause):
        expand_hostlist(hostlist)


words = st.text("abn-_.019", max_size=3)
ranges = st.builds(
    lambda low, more, width: (
        f"{low:0{width}}" + ("" if more is None else f"-{low + more:0{width}}")
    ),
    st.integers(0, 1005),
    st.none() | st.integers(0, 12),
    st.integers(1, 4),
)
brackets = st.lists(ranges, min_size=1, max_size=3).map(lambda items: f"[{','.join(items)}]")
patterns = st.builds(
    lambda parts, end: "n" + "".join(word + bracket for word, bracket in parts) + end,
    st.lists(st.tuples(words, brackets), max_size=2),
    words,
)
hostlists = st.lists(patterns, min_size=1, max_size=3).map(",".join)


@given(hostlists)
def test_expansion_agrees_with_an_independent_implementation(text):
    """python-hostlist keeps Slurm's order, padding and repeats."""
    names = peer.expand_hostlist(text, allow_duplicates=True)
    assert (expand_hostlist(text), count_hostlist(text)) == (names, len(names))


@given(hostlists, st.booleans())
def test_a_compressed_hostlist_names_the_same_hosts(text, before_domains):
    names = expand_hostlist(text)
    compressed = compress_hostlist(names, before_domains=before_domains)
    assert sorted(peer.expand_hostlist(compressed, allow_duplicates=True)) == sorted(set(names))


def test_runs_are_joined_across_a_change_of_width_and_only_for_equal_padding():
    assert compress_hostlist(["n10", "n9", "n8", "n011", "n012", "x"]) == "n[8-10,011-012],x"
