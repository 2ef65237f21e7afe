from itertools import combinations

from hypothesis import given
from hypothesis import strategies as st

from snugfit.planner.allocator import Buffer, place

buffers = st.builds(
    lambda nbytes, start, length: Buffer(nbytes, start, start + length),
    st.integers(0, 50),
    st.integers(0, 20),
    st.integers(0, 10),
)


@given(st.lists(buffers, max_size=30))
def test_buffers_that_are_alive_together_never_overlap(given_buffers):
    for (a, at), (b, bt) in combinations(zip(given_buffers, place(given_buffers), strict=True), 2):
        together = a.start <= b.end and b.start <= a.end
        assert not (together and max(at, bt) < min(at + a.nbytes, bt + b.nbytes))


def test_a_chain_needs_room_for_only_two():
    assert set(place([Buffer(64, i, i + 1) for i in range(10)], 128)) == {0, 64}
