"""Hypothesis strategies for policies, demand and nodes."""

from hypothesis import strategies as st

from rackbank.policy.classes import CpuAmount, Policy, ServiceClass

LEAVES = ["a", "b/x", "b/y", "c/m/p", "c/q"]
SHARES = st.one_of(st.integers(1, 100), st.sampled_from([0, 1e-300, 1e308]))
CPUS = st.one_of(st.just(0.0), st.floats(0.01, 64))


@st.composite
def policies(draw, caps=True):
    amounts = (
        st.none()
        | st.builds(CpuAmount, st.floats(0, 1), st.just(True))
        | st.builds(CpuAmount, CPUS)
    )
    return Policy(
        ServiceClass(
            name,
            draw(SHARES),
            min=draw(amounts),
            max=draw(amounts) if caps else None,
            node_min=draw(st.sampled_from([None, None, 0.0, 0.15])),
        )
        for name in ["b", "c", "c/m", *LEAVES]
    )


demands = st.dictionaries(st.sampled_from(LEAVES), CPUS)
nodes = st.lists(st.tuples(st.sampled_from([1.0, 4.0, 32.0]), demands), min_size=1, max_size=6)
