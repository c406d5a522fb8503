"""What must hold before TVM is used: versions that work together, and a full thread pool."""

import math
import os
from functools import cache
from importlib import metadata
from pathlib import Path

import psutil
from packaging.specifiers import SpecifierSet

from schedlib.base.errors import SchedlibError

REQUIRED = {"apache-tvm": ">=0.27.0.post1,<0.28", "apache-tvm-ffi": ">=0.1.14.post0,<0.1.15"}
# Before a number that we put in TVM's settings. TVM reads past it, and a child process can tell
# that the user did not choose that number.
_OURS = "+"
_COUNT, _BINDING = "TVM_NUM_THREADS", "TVM_BIND_THREADS"
_SYSTEM_CPUS = Path("/sys/devices/system/cpu")


class UnusableInstall(SchedlibError, ImportError):
    """The installed TVM cannot work."""


def check_versions() -> None:
    """Read from package metadata, because importing a mismatched pair can itself crash."""
    for package, wanted in REQUIRED.items():
        try:
            found = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue  # A source build of TVM has no metadata, and its owner knows best.
        if not SpecifierSet(wanted).contains(found, prereleases=True):
            pins = " ".join(f'"{name}{versions}"' for name, versions in REQUIRED.items())
            fault = f"schedlib cannot work with {package} {found}"
            raise UnusableInstall(f"{fault}. Run: pip install {pins}")


def allowed_cpus() -> set[int]:
    """The calling thread's affinity mask, as it is now."""
    has_mask = hasattr(os, "sched_getaffinity")
    return os.sched_getaffinity(0) if has_mask else set(range(os.cpu_count() or 1))


def usable_cores() -> int:
    """Physical cores that this thread may use, within its affinity mask and CPU quota."""
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or 1
    cores = {_fact_of(cpu, "topology/thread_siblings_list") or cpu for cpu in allowed_cpus()}
    return min(len(cores), cpu_quota() or len(cores))


def chosen_threads() -> int | None:
    """The count that the user has set in the environment."""
    for name in (_COUNT, "OMP_NUM_THREADS"):
        chosen = os.environ.get(name, "").partition(",")[0].strip()  # OpenMP takes a list.
        if chosen.isdecimal():
            return max(int(chosen), 1)
    return None


def thread_count() -> int:
    """The threads that compiled code runs on."""
    return chosen_threads() or usable_cores()


def may_pin(threads: int) -> bool:
    """Else threads pinned to CPUs 0..n may be siblings, or where every other such process is."""
    return threads == usable_cores() == os.cpu_count()


def use_all_cores() -> None:
    """TVM's runtime assumes that half of all x86 CPUs are hyperthreads, and leaves them idle."""
    if not os.environ.get(_COUNT, "").strip().isdecimal():
        os.environ[_COUNT] = f"{_OURS}{thread_count()}"
    # With cores of several speeds, TVM's pinning would narrow the caller's mask to the fastest.
    speeds = {_fact_of(cpu, "cpufreq/scaling_max_freq") for cpu in allowed_cpus()}
    let_tvm_bind(may_pin(thread_count()) and len(speeds) == 1)


def let_tvm_bind(allowed: bool) -> None:
    """Whether TVM may set its threads' masks, unless the user has said."""
    if os.environ.get(_BINDING, _OURS).startswith(_OURS):
        os.environ[_BINDING] = f"{_OURS}{allowed:d}"


@cache
def _fact_of(cpu: int, name: str) -> str:
    return read_setting(_SYSTEM_CPUS / f"cpu{cpu}" / name)


def check_bytes(what: str, needed: int) -> None:
    if needed > (memory := psutil.virtual_memory().total):
        raise SchedlibError(
            f"Running {what} would take {needed / 2**30:,.0f} GiB, and this machine's memory is "
            f"{memory / 2**30:.0f} GiB. Use smaller shapes."
        )


def read_setting(path: str | Path) -> str:
    """The text of a file under /sys, or "" where this kernel has none."""
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""


def cpu_quota(root: Path = Path("/")) -> int | None:
    """In whole CPUs: the tightest quota on this process's cgroup, or on any above it."""
    mount = root / "sys/fs/cgroup"
    folders = {mount, mount / "cpu"}
    for line in read_setting(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            own = Path(group.lstrip("/"))
            top = mount / "cpu" if controllers else mount
            folders |= {top / level for level in (own, *own.parents)}
    return min(filter(None, map(_quota_of, folders)), default=None)


def _quota_of(cgroup: Path) -> int | None:
    quota, _, period = read_setting(cgroup / "cpu.max").partition(" ")
    quota = quota or read_setting(cgroup / "cpu.cfs_quota_us")
    period = period or read_setting(cgroup / "cpu.cfs_period_us")
    return math.ceil(int(quota) / int(period)) if quota.isdigit() and period.isdigit() else None


check_versions()
use_all_cores()
