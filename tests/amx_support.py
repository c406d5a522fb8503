"""Targets with AMX, and running tests under its emulator on a CPU that has none."""

import ctypes
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from support import FEATURES, HOST

import schedlib
from schedlib.target.resolve import target_config

HAS_AMX = {"amx-tile", "amx-int8", "amx-bf16"} <= FEATURES
_FOLDER = Path(__file__).with_name("amx")


def with_amx(config):
    """The rest of the code runs natively."""
    added = [*config.get("mattr", []), "+amx-tile", "+amx-int8", "+amx-bf16"]
    return schedlib.resolve_target(config | {"mattr": added})


WIDEST = with_amx(target_config(HOST))
NARROW = with_amx({"kind": "llvm", "mcpu": "haswell", "num-cores": 3})
XEON = schedlib.resolve_target("llvm -mcpu=sapphirerapids -num-cores 2")


def environment_for_amx(folder):
    """For a child process, since the emulator must be loaded ahead of the C library."""
    if HAS_AMX:
        return dict(os.environ)
    library = Path(folder, "emulator.so")
    flags = "-O3", "-mavx2", "-mfma", "-shared", "-fPIC"
    subprocess.run(["cc", *flags, _FOLDER / "emulator.c", "-o", library, "-lm"], check=True)
    return os.environ | {"LD_PRELOAD": str(library)}


def run_on_amx(folder, *arguments):
    """The fault handler would take the emulator's signal."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:faulthandler", *arguments]
    done = subprocess.run(
        [*command, _FOLDER / "on_the_unit.py"],
        env=environment_for_amx(folder),
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr


@contextmanager
def counted():
    """It gives the products and the loads that ran, or nothing on real hardware."""

    def now():
        names = () if HAS_AMX else ("products", "loads")
        return {
            name: ctypes.c_long.in_dll(ctypes.CDLL(None), f"amx_{name}").value for name in names
        }

    before, counts = now(), {}
    yield counts
    counts |= {name: count - before[name] for name, count in now().items()}
