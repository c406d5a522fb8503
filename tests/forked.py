"""Running checks in processes of their own, so that a crash is one more verdict."""

import gc
import json
import os
import resource
import signal
from collections import deque
from pathlib import Path

import psutil

from schedlib.base.errors import summarize

MOST_SECONDS, MOST_BYTES = 900, 6 * 2**30


def forked(check, names):
    """What `check` returns for each name, which starts with a verdict and its reason.

    One child serves many, and so stays warm. If it dies, the next child starts after that name.
    """
    pending = deque(names)
    while pending:
        reader, writer = os.pipe()
        if not (child := os.fork()):
            _serve(check, pending, writer)
        os.close(writer)
        with os.fdopen(reader) as answers:
            for answer in answers:
                yield pending.popleft(), json.loads(answer)
        if os.waitpid(child, 0)[1] and pending:
            yield pending.popleft(), ["crashed", ""]


def _serve(check, names, writer):
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    for name in names:
        signal.alarm(MOST_SECONDS)  # A hang counts as a crash.
        try:
            verdict = check(name)
        except Exception as error:  # noqa: BLE001 - It is reported.
            verdict = "failed", f"{type(error).__name__}: {summarize(error)}"
        os.write(writer, f"{json.dumps(verdict)}\n".encode())
        if psutil.Process().memory_info().data > MOST_BYTES // 2:
            break
    os._exit(0)


def add_log_options(parser):
    parser.add_argument("--log", type=Path, help="keeps each verdict, so that a run can resume")
    parser.add_argument(
        "--again", action="append", default=[], help="a logged verdict to try again"
    )


def verdicts_of(check, names, options):
    """By name. Each that the log lacks is found in a fork, and printed."""
    gc.freeze()  # Else each child would copy all that is imported.
    has_log = options.log and options.log.exists()
    rows = [line.split("\t") for line in options.log.read_text().splitlines()] if has_log else []
    logged = {name: verdict for verdict, name, *_ in rows}
    found = {name: logged.get(str(name)) for name in names}
    missing = [name for name, verdict in found.items() if verdict in (None, *options.again)]
    for name, (verdict, *reasons) in forked(check, missing):
        found[name] = verdict
        line = "\t".join(" ".join(str(part).split()) for part in (verdict, name, *reasons))
        print(line, flush=True)
        if options.log:
            with options.log.open("a") as log:
                print(line, file=log)
    return found
