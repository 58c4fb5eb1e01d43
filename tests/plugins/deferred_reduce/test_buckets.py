from hypothesis import given
from hypothesis import strategies as st

from isotrain_plugins.deferred_reduce.buckets import plan_buckets

spans = st.tuples(st.integers(0, 5), st.integers(0, 20), st.integers(1, 20)).map(
    lambda drawn: (drawn[0], drawn[1], drawn[1] + drawn[2])
)


@given(st.lists(st.lists(spans, max_size=5), min_size=2, max_size=4), st.integers(1, 30))
def test_every_owned_element_travels_once_to_its_place(shares, width):
    buckets = plan_buckets(shares, width)
    for rank, share in enumerate(shares):
        wanted = [
            (span, element - start, parameter, element)
            for span, (parameter, start, stop) in enumerate(share)
            for element in range(start, stop)
        ]
        pieces = [piece for bucket in buckets for piece in bucket.rows[rank]]
        assert wanted == [
            (piece.span, piece.offset + n, piece.parameter, piece.start + n)
            for piece in pieces
            for n in range(piece.size)
        ]
    freed = set()
    for bucket in buckets:
        assert bucket.width <= width
        for row in bucket.rows:
            columns = [piece.column + n for piece in row for n in range(piece.size)]
            assert columns == list(range(len(columns))) and len(columns) <= bucket.width
            assert not freed & {piece.parameter for piece in row}
        freed |= set(bucket.finished)
    assert freed == {parameter for share in shares for parameter, _, _ in share}
    longest = max(sum(stop - start for _, start, stop in share) for share in shares)
    assert sum(bucket.width for bucket in buckets) == longest
