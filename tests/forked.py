"""Running a check in a process of its own, so that a crash is one more verdict."""

import json
import os
import signal

from schedlib.base.errors import summarize

MOST_SECONDS = 900


def forked(check, *arguments):
    """What `check` returns, which starts with a verdict and its reason."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        signal.alarm(MOST_SECONDS)  # A hang counts as a crash.
        try:
            verdict = check(*arguments)
        except Exception as error:  # noqa: BLE001 - It is reported.
            verdict = "failed", f"{type(error).__name__}: {summarize(error)}"
        os.write(writer, json.dumps(verdict).encode())
        os._exit(0)
    os.close(writer)
    with os.fdopen(reader) as answer:
        verdict = json.loads(answer.read() or '["crashed", ""]')
    os.waitpid(child, 0)
    return verdict
