"""All the work for a host with a CUDA GPU, most valuable first, within a deadline.

It runs from a checkout, and installs and downloads nothing. Each result is appended to
OUT/results.jsonl as it comes, so a run that is cut short keeps what it has.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

START = time.monotonic()
sys.path.insert(1, str(Path(__file__).resolve().parents[1]))
sys.modules["torch"] = None  # TVM would spend seconds on it, and only the peers' workers need it.

from gpu_parts import host, kernel_parts, model_parts
from gpu_parts.log import Log
from gpu_parts.run import FULL, REHEARSAL, Run

# name: (the part, its share of the time). What one leaves unused goes to those after it.
PARTS = {
    "check": (kernel_parts.check, 10),
    "time": (kernel_parts.time, 10),
    "sweep": (kernel_parts.sweep, 6),
    "tune": (kernel_parts.tune, 5),
    "model": (model_parts.on_the_gpu, 6),
    "cpu": (model_parts.on_cores, 8),
}
HOST_SECONDS = 60


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, default="gpu-results", help="(default: gpu-results)")
    add("--only", nargs="+", choices=PARTS, metavar="PART", help=f"of {', '.join(PARTS)}")
    add("--seconds", type=float, default=460, help="for the whole run (default: 460)")
    add("--rehearse", action="store_true", help="tiny sizes, and the peers on the CPU")
    options = parser.parse_args()
    waiting = [name for name in PARTS if name in (options.only or PARTS)]

    def seconds_left():
        return START + options.seconds - time.monotonic()

    with tempfile.TemporaryDirectory() as scratch, Log(options.out, START) as log:
        run = Run(REHEARSAL if options.rehearse else FULL, Path(scratch), log)
        run.part("host", host.describe, min(HOST_SECONDS, seconds_left()))
        for index, name in enumerate(waiting):
            part, share = PARTS[name]
            shares = sum(PARTS[later][1] for later in waiting[index:])
            if run.target or name == "cpu":
                run.part(name, part, seconds_left() * share / shares)
            else:
                log.add(name, {"name": "every job", "status": "failed", "why": "it needs a GPU"})
    return int(log.has_faults)


if __name__ == "__main__":
    sys.exit(main())
