"""What schedlib raises and warns."""

import inspect
import traceback
import warnings
from itertools import takewhile

# What TVM raises when it gives up. Its own errors all derive from these.
TVM_ERRORS = (RuntimeError, ValueError, TypeError, LookupError, AttributeError, AssertionError)


class SchedlibError(Exception):
    """The base of every error that schedlib raises."""


class SchedlibWarning(UserWarning):
    """The category of every warning that schedlib gives."""


class DoesNotFit(SchedlibError):
    """A schedule declines a function. The message is the reason that `explain` shows."""


class OverLimit(SchedlibError):
    """A schedule's knobs need more than the chip has."""


def warn(message: str) -> None:
    """At the line of the user's that called into this package."""
    frames = takewhile(
        lambda frame: (
            frame[0].f_globals.get("__name__", "").startswith(("schedlib.", "contextlib"))
        ),
        traceback.walk_stack(inspect.currentframe()),
    )
    warnings.warn(message, SchedlibWarning, stacklevel=1 + sum(1 for _ in frames))


def summarize(error: BaseException) -> str:
    """The cause of an error on one line. TVM's messages hold whole programs."""
    text = str(error).rpartition("Error message:")[2]
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    return lines[0][:300] if lines else type(error).__name__
