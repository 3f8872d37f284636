"""The counts of `make bench ONLY=decode_counts`, on two layers of the real width."""

from baton_services.backends.checked import PLAIN
from tests.benchmarks.decode_counts import MIXED, count_step


def test_a_decode_step_copies_no_history_waits_once_and_launches_alike_for_any_rows():
    one, short, mixed = (count_step(lengths, layers=2) for lengths in ([2000], [1] * 64, MIXED))
    assert mixed.written == short.written
    assert (one.waits, mixed.waits) == (1, 1)
    assert mixed.launches == one.launches
    gathering = count_step(MIXED, PLAIN, layers=2)  # the counts see the other path's
    assert gathering.written - mixed.written > sum(MIXED) * 2 * 2 * 2 * 128 * 2
    assert gathering.launches > mixed.launches
