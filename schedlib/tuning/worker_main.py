"""The other end of a `Worker`. Run as a script, so that it guards itself before TVM loads."""

import os
import resource
import shutil
import signal
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

_in_call = threading.Lock()


def follow_parent(scratch: str, grace: float) -> None:
    """Standard input closes when the parent ends, however it ends."""
    while os.read(0, 1):
        pass
    _in_call.acquire(timeout=grace)
    shutil.rmtree(scratch, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def main(channel: int, scratch: str, grace: float) -> None:
    os.mkdir(scratch, 0o700)
    os.environ["TMPDIR"] = scratch
    threading.Thread(target=follow_parent, args=(scratch, grace), daemon=True).start()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError):  # When memory runs out, Linux should kill us and not the tuner.
        Path("/proc/self/oom_score_adj").write_text("1000")
    parent = Connection(channel)
    try:
        sys.path[:] = parent.recv()
        sys.modules["torch"] = None  # type: ignore[assignment]  # TVM would spend seconds on it.
        from schedlib.base.errors import summarize

        parent.send((True, None))
        while True:
            function, arguments = parent.recv()
            try:
                with _in_call:
                    reply = (True, function(*arguments))
            except Exception as error:  # noqa: BLE001 - The parent records it as the trial's cause.
                reply = (False, f"{type(error).__name__}: {summarize(error)}")
            parent.send(reply)
    except (EOFError, ConnectionError):
        threading.Event().wait()  # The parent is gone, and `follow_parent` is cleaning up.


if __name__ == "__main__":
    del sys.path[0]  # Our neighbours must not shadow other modules.
    main(int(sys.argv[1]), sys.argv[2], float(sys.argv[3]))
