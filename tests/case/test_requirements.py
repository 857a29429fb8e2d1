import pytest

from bisect_cli.case.requirements import parse_requirements
from bisect_cli.errors import CaseError


@pytest.mark.parametrize("text", ["a>=1,<2 b[x,y]==3", " a >= 1, < 2, b[x, y] == 3,", "a>=1,<2,b[x,y]==3"])
def test_requirements_are_parted_by_spaces_or_commas(text):
    assert [str(each) for each in parse_requirements(text)] == ["a<2,>=1", "b[x,y]==3"]


@pytest.mark.parametrize("text", ["--index-url=x a", "-e .", "a==1\n-r other.txt", "a=1"])
def test_what_is_no_requirement_is_refused(text):
    with pytest.raises(CaseError, match="no package release"):
        parse_requirements(text)
