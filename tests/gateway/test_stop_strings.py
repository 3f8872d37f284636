from hypothesis import given, settings
from hypothesis import strategies as st

from baton_gateway.streaming.stop_strings import StopStrings


@settings(max_examples=400)
@given(st.lists(st.text("ab雪", max_size=4)), st.lists(st.text("ab雪", min_size=1, max_size=4), max_size=3))
def test_the_text_ends_before_the_first_stop_string_however_it_is_split(pieces, stops):
    text = "".join(pieces)
    cuts = (
        end - len(stop)
        for end in range(len(text) + 1)
        for stop in sorted(stops, key=len, reverse=True)
        if text[:end].endswith(stop)
    )
    cut, stream = next(cuts, None), StopStrings(stops)
    assert "".join(map(stream.add, pieces)) + stream.flush() == text[:cut]
    assert stream.found == (cut is not None)


def test_only_what_may_start_a_stop_string_is_held_back():
    stream = StopStrings(["END"])
    assert [stream.add(piece) for piece in ("the E", "N", "T", "ER")] == ["the ", "", "ENT", "ER"]
