"""Seeded property tests: payloads and durations."""

import json
from datetime import timedelta

import psycopg
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from conveyor_pg import InvalidValue, _checks

SEEDED = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


any_text = st.text(st.characters(exclude_categories=()), max_size=20)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | any_text,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(any_text, inner, max_size=4),
    max_leaves=12,
)


def canonical(value):
    """Tells 1 from 1.0 and True, but not key order or the sign of zero."""
    if isinstance(value, dict):
        return {key: canonical(item) for key, item in value.items()}
    return [canonical(item) for item in value] if isinstance(value, list) else (type(value), value)


@pytest.mark.slow
def test_a_payload_comes_back_equal_or_postgresql_could_not_have_held_it(sync_app, sql):
    queue = sync_app.queue()

    @settings(SEEDED, max_examples=400)
    @given(json_values)
    def check(value):
        try:
            job = queue.add("a", value)
        except InvalidValue:
            with pytest.raises((psycopg.DataError, UnicodeError)):
                sql("select %s::jsonb", json.dumps(value, ensure_ascii=False))
        else:
            assert canonical(queue.get_job(job.id).data) == canonical(value)

    check()


@SEEDED
@given(
    st.lists(st.integers(0, 999), min_size=5, max_size=5), st.sampled_from(["", " "]), st.booleans()
)
def test_a_duration_means_the_same_in_every_form(amounts, gap, is_wordy):
    units = ["days", "hours", "minutes", "seconds", "milliseconds"]
    expected = timedelta(**dict(zip(units, amounts, strict=True)))
    spellings = units if is_wordy else ["d", "H", "m", "s", "ms"]
    text = "in " * is_wordy + gap.join(
        f"{n}{gap}{unit}" for n, unit in zip(amounts, spellings, strict=True)
    )
    for form in (text, expected, expected.total_seconds(), f"{expected.total_seconds():f}"):
        assert _checks.seconds("delay", form) == pytest.approx(expected.total_seconds())


@SEEDED
@given(st.text("0123456789.-e smhdin", max_size=12) | st.floats() | st.integers())
def test_a_duration_is_in_range_or_refused_by_name(value):
    try:
        assert 0 <= _checks.seconds("delay", value) <= _checks.MAX_SECONDS
    except InvalidValue as error:
        assert str(error).startswith("delay ")


@pytest.mark.parametrize(
    "text", ["-5m", "5 months", "1h-30m", "1,5s", "1..5s", "m", "", "1e3s", "1h 30"]
)
def test_an_unclear_duration_is_refused(text):
    with pytest.raises(InvalidValue, match="not a duration"):
        _checks.seconds("delay", text)
