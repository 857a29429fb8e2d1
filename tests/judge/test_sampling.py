import pytest

from bisect_cli.judge.sampling import _first_other_character


@pytest.mark.parametrize(
    ("a", "b", "same"),
    [
        (" Paris is", "Paris is", True),
        ("a</s> b<id 300>c", "a b c", True),
        ("ab\ufffd\ufffdc", "ab\ufffdAc", True),
        ("<think>Paris is", "<think>Parisis", False),
        ("<s>a b", "<s> a ▁b", False),
        ("a\nb", "a<0x0A>b", False),
        ("a b", "a b c", False),
    ],
)
def test_texts_are_compared_apart_from_what_libraries_honestly_print_otherwise(a, b, same):
    assert (_first_other_character(a, b) is None) == same
