"""What must hold before TVM is used: versions that work together, and a full thread pool."""

import math
import os
from importlib import metadata
from pathlib import Path

import psutil
from packaging.specifiers import SpecifierSet

from schedlib.base.errors import SchedlibError

REQUIRED = {"apache-tvm": ">=0.27.0.post1,<0.28", "apache-tvm-ffi": ">=0.1.14.post0,<0.1.15"}
# Read now, since TVM narrows the mask of a thread that runs a kernel.
CPUS = sorted(
    os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
)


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


def usable_cores() -> int:
    """Physical cores that this process may use, within its affinity mask and CPU quota."""
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or 1
    cores = {
        read_setting(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or cpu
        for cpu in CPUS
    }
    return min(len(cores), cpu_quota() or len(cores))


def thread_count() -> int:
    """The threads that compiled code runs on in this process."""
    for name in ("TVM_NUM_THREADS", "OMP_NUM_THREADS"):
        chosen = os.environ.get(name, "").partition(",")[0].strip()  # OpenMP takes a list.
        if chosen.isdecimal():
            return max(int(chosen), 1)
    return usable_cores()


def use_all_cores() -> None:
    """TVM's runtime assumes that half of all x86 CPUs are hyperthreads, and leaves them idle."""
    os.environ["TVM_NUM_THREADS"] = str(threads := thread_count())
    if not threads == usable_cores() == os.cpu_count():
        # TVM would pin its threads to CPUs 0..n, which may be siblings, outside our mask, or
        # where every other such process is.
        os.environ.setdefault("TVM_BIND_THREADS", "0")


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
