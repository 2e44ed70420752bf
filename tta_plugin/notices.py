"""The library's own warnings."""

import warnings
from pathlib import Path


class TTAWarning(UserWarning):
    """The call went through, but perhaps not as you meant it."""


def warn(message: str) -> None:
    """The warning points at the user's line."""
    warnings.warn(message, TTAWarning, stacklevel=2, skip_file_prefixes=(str(Path(__file__).parent),))
