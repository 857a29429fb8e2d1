import pytest

from bisect_hooks.core.releases import newer_than_tested


@pytest.mark.parametrize("release", ["0.35.0", "0.35.0+cpu", "0.35.0rc1", "0.9.12", "0.35"])
def test_a_release_up_to_the_newest_tested_gets_no_note(release):
    assert newer_than_tested("vLLM", release, "0.35.0", "it runs") == ()


@pytest.mark.parametrize("release", ["0.35.1", "0.100.0", "1.0.0.dev3+g12ab", "dev"])
def test_a_later_or_unknown_release_is_named_with_what_was_checked(release):
    [note] = newer_than_tested("vLLM", release, "0.35.0", "its rows are in order")
    assert release in note.message and "0.35.0" in note.message and "its rows are in order" in note.message
