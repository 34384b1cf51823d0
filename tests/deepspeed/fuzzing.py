"""Damage to nested dicts, such as configs and states."""

import copy

from hypothesis import strategies as st

EDGES = [0, 1, -1, 2, 7, 2**31, 2**53 + 1, 2**61, 2**62, 2**64, -(2**64), 10**400, 0.5, 5e-324, 1e-9, 1e19]
SCALARS = st.one_of(
    st.sampled_from(EDGES),
    st.integers(-5, 200),
    st.floats(),
    st.sampled_from([None, True, False, "", "\0", "x" * 5000, ".", "value", "percentile", "custom"]),
    st.sampled_from(["fixed_linear", "fixed_root", "fixed_discrete", "single_cluster", "schedule_based"]),
)
VALUES = SCALARS | st.lists(SCALARS, max_size=4) | st.dictionaries(SCALARS, SCALARS, max_size=2)


def _places(node):
    for key, value in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(value, dict | list):
            yield from _places(value)


def damaged(data, original):
    """Return a copy in which up to three entries, at any depth, are replaced or removed."""
    result = copy.deepcopy(original)
    for _ in range(data.draw(st.integers(1, 3))):
        if places := list(_places(result)):
            node, key = places[data.draw(st.integers(0, len(places) - 1))]
            if data.draw(st.integers(0, 5)) == 5:
                del node[key]
            else:
                node[key] = data.draw(VALUES)
    return result
