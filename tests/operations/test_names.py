"""Names, as the command and the admin show them."""

from hypothesis import example, given, settings
from hypothesis import strategies as st

from django_redislock.operations.names import shorten, spell, unspell

awkward = st.sampled_from([*" \\\nnx20u\t\udcff\u200d", "\U000e0001"])


@settings(derandomize=True, database=None, deadline=None)
@given(st.text(awkward | st.characters()))
@example("a\\n  b\n ")
def test_a_spelled_name_can_be_read_back_and_survives_a_browser(name):
    text = spell(name)
    assert unspell(text) == name
    assert text.isprintable()
    assert " ".join(text.split()) == text


def test_ordinary_names_stay_as_they_are():
    for name in ("order:42", "two words", "żółć"):
        assert shorten(name) == name


def test_long_names_that_differ_only_in_the_middle_stay_distinct():
    first, second = (shorten("x" * 500 + middle + "x" * 523) for middle in "ab")
    assert first != second
    assert len(first) < 80
