import astropy.time
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gammalike as gl
from gammalike.lat.filters import Filter
from gammalike.lat.livetime import Livetime, Pointings, livetime_grid
from gammalike.lat.times import Intervals, to_met

ROWS = {
    "A": np.array([0.0, 1, 2, 3]),
    "ROCK_ANGLE": np.array([-60, -50, 50, np.nan]),
    "RA_SUN": np.array([0.0, 10, 20, 30]),
}
SPANS = st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30)), max_size=6)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A>0 && ABS(ROCK_ANGLE)<52", [0, 1, 1, 0]),
        ("(a==0)||(A.ge.2.and..not.(a.eq.3))", [1, 0, 1, 0]),
        ("A == 1 || A == 2 && A > 5", [0, 1, 0, 0]),
        ("!(ROCK_ANGLE > 0)", [1, 1, 0, 0]),
        ("ROCK_ANGLE != 50 || A = 3", [1, 1, 0, 1]),
        ("angsep(20, 0, RA_SUN, 0.) > 1.5d1", [1, 0, 0, 0]),
        ("-A**2 + 10 - 2 - 4 == 0 && 2^3^2 == 512", [0, 0, 1, 0]),
        ("cos(A * #pi) > 0 && A % 2 != T", [1, 0, 1, 0]),
    ],
)
def test_filters(text, expected):
    assert Filter(text)(ROWS.__getitem__).tolist() == expected


@pytest.mark.parametrize(
    "text", ["A >", "A B", "(A", "A & 1", "__import__('os')", "abs(A, A)", "(" * 500 + "A" + ")" * 500, "A+" * 10**5]
)
def test_bad_filters(text):
    with pytest.raises(gl.InputError, match="filter"):
        Filter(text)


@settings(max_examples=300)
@given(st.lists(st.sampled_from([*"A()!-,.1e", "&&", "||", ">", "**", "abs", "min", "#", " ", "²"]), max_size=9))
def test_any_text_is_a_filter_or_an_error(tokens):
    try:
        parsed = Filter("".join(tokens))
    except gl.InputError as error:
        assert "filter" in str(error)
    else:
        assert parsed(lambda name: ROWS["A"]).dtype == bool


def test_times():
    # The fifth leap second since 2001 came at the end of 2016.
    assert to_met("2017-01-01") - to_met("2016-12-31T23:59:59Z") == 2
    assert to_met("2021-06-12 15:00:00+03:00") == pytest.approx(
        to_met(astropy.time.Time("2021-06-12T12:00:00")), abs=1e-3
    )
    assert to_met(59377.5) == to_met("MJD 59377.5") == pytest.approx((59377.5 - 51910 - 7.4287037037e-4) * 86400)
    assert to_met("6.45e8") == 6.45e8


@given(SPANS, SPANS)
def test_intervals_behave_as_sets(first, second):
    seconds = np.arange(31) + 0.5
    one, other = (Intervals.of(*np.reshape(spans, (-1, 2)).T) for spans in (first, second))
    own, theirs = (np.array([any(a < t < b for a, b in spans) for t in seconds]) for spans in (first, second))
    assert np.array_equal(one.intersection(other).holds(seconds), own & theirs)
    assert np.array_equal(one.without(other).holds(seconds), own & ~theirs)
    assert np.array_equal(one.overlap(seconds - 0.5, seconds + 0.5), own) and one.duration == own.sum()


@pytest.mark.parametrize("zmax", [90, 180])
def test_livetime_is_a_histogram_of_inclinations(zmax):
    random = np.random.default_rng(0)
    boresights, zeniths = (v / np.linalg.norm(v, axis=1, keepdims=True) for v in random.normal(size=(2, 3000, 3)))
    rows, livetime = Pointings(boresights, zeniths, random.random((3000, 2))), Livetime.empty(livetime_grid(10, 80, 12))
    livetime.add(rows, zmax)
    for pixel in range(0, livetime.grid.size, 37):
        vector = livetime.grid.centres[pixel]
        weights = rows.seconds[:, 1] * (np.degrees(np.arccos(zeniths @ vector)) < zmax)
        expected = np.histogram(np.sqrt(1 - boresights @ vector), np.linspace(0, 1, 41), weights=weights)[0]
        assert livetime.seconds[pixel, livetime.cosines > 0.2, 1] == pytest.approx(expected[livetime.cosines > 0.2])
