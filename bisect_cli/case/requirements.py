"""Reads the `requires` setting."""

from __future__ import annotations

import re

from packaging.requirements import InvalidRequirement, Requirement

from bisect_cli.errors import CaseError


def parse_requirements(text: str) -> list[Requirement]:
    """Spaces and commas part requirements, except around an operator: `a>=1,<2 b == 3`."""
    tight = re.sub(r"\s*(===|[<>=!~]=|[<>@])\s*", r"\1", text.strip())
    requirements = []
    for word in filter(None, re.split(r"[\s,]+(?![\s,]*[<>=!~])(?![^\[]*\])", tight)):
        try:
            requirements.append(Requirement(word))
        except InvalidRequirement:
            raise CaseError(
                f"{word!r} in requires= is no package release. Write it as in transformers==4.44.2."
            ) from None
    return requirements
