"""What one trial can show."""

from __future__ import annotations

from typing import Final, Literal

Result = Literal["same fault", "other fault", "agree", "skipped"]

SAME: Final = "same fault"
OTHER: Final = "other fault"
AGREE: Final = "agree"
SKIPPED: Final = "skipped"
GOOD = (AGREE, OTHER)  # it ran, and the fault that is sought was not there
