import pytest
from hypothesis import given
from hypothesis import strategies as st

from glideway.common.config.times import parse_time

JANUARY = 1798761600  # 2027-01-01 00:00 UTC
DAY = 86400
NOW = JANUARY + 10 * DAY + 3600


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *((text, JANUARY) for text in ("2027", "2027-01", "2027-1-1", " 2027-01-01 ", "20270101")),
        ("2027-02", JANUARY + 31 * DAY),
        ("2027-01-01 08:00", JANUARY + 8 * 3600),
        ("2027-01-01 08:00 UTC", JANUARY + 8 * 3600),
        ("2027-01-01t08:00:30z", JANUARY + 8 * 3600 + 30),
        ("2027-01-01T08:00-06:00", JANUARY + 14 * 3600),
        ("1798761600.5", JANUARY + 0.5),
        ("@1798761600", JANUARY),
        ("0", 0),
        ("Now", NOW),
        ("today", JANUARY + 10 * DAY),
        ("yesterday", JANUARY + 9 * DAY),
        ("-7d", NOW - 7 * DAY),
        ("2 hours ago", NOW - 7200),
        ("+2h", NOW + 7200),
    ],
)
def test_times_as_people_type_them(text, expected):
    assert parse_time(text, NOW) == expected


@pytest.mark.parametrize("text", ["", "7d", "01/02/2027", "2027-13", "2027-02-30", "nan", "12"])
def test_what_is_no_time_gets_examples(text):
    with pytest.raises(ValueError, match='is not a time; write "2027-01-31 08:00"'):
        parse_time(text, NOW)


@pytest.mark.parametrize("text", ["1969", "1798761600000", "-99999d"])
def test_a_time_that_no_message_can_hold(text):
    with pytest.raises(ValueError, match="out of range"):
        parse_time(text, NOW)


@given(st.text("0123456789-+:TZ d.@", max_size=25))
def test_any_text_gives_a_time_or_a_clear_error(text):
    try:
        assert 0 <= parse_time(text, NOW) <= 1e11
    except ValueError as error:
        assert str(error).startswith(repr(text))
