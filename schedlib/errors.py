"""What schedlib raises and warns."""

import warnings


class SchedlibError(Exception):
    """The base of every error that schedlib raises."""


class SchedlibWarning(UserWarning):
    """The category of every warning that schedlib gives."""


class DoesNotFit(SchedlibError):
    """A schedule declines a function. The message is the reason that `explain` shows."""


def warn(message: str) -> None:
    warnings.warn(message, SchedlibWarning, stacklevel=3)


def summarize(error: BaseException) -> str:
    """The cause of an error on one line. TVM's messages hold whole programs."""
    text = str(error).rpartition("Error message:")[2]
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    return lines[0][:300] if lines else type(error).__name__
