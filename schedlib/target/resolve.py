"""From whatever a user calls a target to a complete `Target`."""

import json
import re
import shlex
from collections.abc import Mapping
from functools import cache
from typing import Any, TypeAlias

import tvm
from tvm.target import Target, TargetKind, codegen

from schedlib.base.environment import thread_count, use_all_cores
from schedlib.base.errors import FAULTS, SchedlibError, summarize
from schedlib.target.features import features_of, needed_features
from schedlib.target.gpu import HOPPER, capability_of
from schedlib.target.host import first_host_facts, host_facts, lacking
from schedlib.target.microarchitectures import from_label
from schedlib.target.nvrtc import find_headers

TargetLike: TypeAlias = Target | Mapping[str, Any] | str | None

_AARCH64_BOARD = {"kind": "llvm", "mtriple": "aarch64-linux-gnu", "num-cores": 4}
BOARDS: dict[str, dict[str, Any]] = {
    "pi3": {
        "kind": "llvm",
        "mtriple": "armv7l-linux-gnueabihf",
        "mcpu": "cortex-a53",
        "mattr": ["+neon"],
        "mfloat-abi": "hard",
        "num-cores": 4,
    },
    "pi4": {**_AARCH64_BOARD, "mcpu": "cortex-a72"},
    "pi5": {**_AARCH64_BOARD, "mcpu": "cortex-a76"},
}
_ASSUMED_BOARD_CORES = 4
_ASSUMED_GPU = "sm_80"
_PLAIN_HOPPER = "sm_90"
_MOST_CORES = 2**16
_SPELLINGS = {"arm64": "aarch64", "amd64": "x86_64", "i686": "i386", "i586": "i386", "i486": "i386"}
_SPELLINGS |= {f"ppc{rest}": f"powerpc{rest}" for rest in ("", "64", "64le")}


def resolve_target(target: TargetLike = None) -> Target:
    """A `Target` with its missing facts (CPU model, cores, GPU limits) filled in.

    Takes a `Target`, a dict, a tag, a board's short name (`"pi4"`) or an old-style string
    (`"llvm -mcpu=znver3 -num-cores 2"`). `None` means `Target.current()`, else this machine.
    """
    config = target_config(target)
    if config["kind"] == "llvm":
        _complete_cpu(config)
    elif config["kind"] == "cuda":
        capability_of(config["arch"])
        find_headers()
        config.setdefault("max_threads_per_block", 1024)
        config.setdefault("max_shared_memory_per_block", 48 * 1024)
        for limit in ("max_threads_per_block", "max_shared_memory_per_block"):
            if config[limit] < 1:
                raise SchedlibError(f"{limit} must be at least 1, not {config[limit]}.")
    return _make_target(config)


def resolve_remote_target(target: TargetLike) -> Target:
    """The same for a target that is not this machine, so that no fact is taken from here."""
    if target is None and Target.current(allow_none=True) is None:
        return resolve_target()
    config = target_config(target)
    if config["kind"] == "llvm":
        if "num-cores" not in config:
            raise SchedlibError(
                "A remote CPU target must say how many cores it has. Add -num-cores, "
                f"or use one of {', '.join(BOARDS)}."
            )
        if "mattr" not in config and is_native(config["mtriple"]):
            config.setdefault("mcpu", "generic")
    return resolve_target(config)


def target_config(target: TargetLike) -> dict[str, Any]:
    """The facts that the user gave, checked, and nothing more."""
    if target is None:
        target = Target.current(allow_none=True) or "llvm"
    if isinstance(target, str):
        target = _parse(target.strip())
    if isinstance(target, Mapping):
        target = _make_target(dict(target))
    if not isinstance(target, Target):
        raise SchedlibError(
            f"target must be a Target, a dict or a string, not {type(target).__name__}. "
            "Leave it out to use this machine."
        )
    config = dict(json.loads(str(target)))
    if config["kind"] == "llvm":
        config.setdefault("mtriple", codegen.llvm_get_system_triple())
    _check_llvm_names(config)
    return config


def names_its_cpu(target: TargetLike) -> bool:
    """If not, `tvm.compile` with the same target builds for a generic CPU, not for this one."""
    return bool({"mcpu", "mattr"} & target_config(target).keys())


def is_cpu(target: Target) -> bool:
    return bool(target.kind.name == "llvm")


def architecture(triple: str) -> str:
    """One name for each instruction set: x86_64, aarch64, arm, riscv64, ..."""
    name = triple.partition("-")[0]
    return "arm" if re.fullmatch(r"(arm|thumb)(eb)?(v\d.*)?", name) else _SPELLINGS.get(name, name)


def is_native(triple: str) -> bool:
    return architecture(triple) == architecture(codegen.llvm_get_system_triple())


def missing_here(target: Target) -> str:
    """What this machine lacks to run a CPU target's code, or ""."""
    if not is_native(target.attrs["mtriple"]):
        return f"the {architecture(target.attrs['mtriple'])} architecture"
    return ", ".join(lacking(needed_features(target)))


def target_key(target: Target) -> str:
    """The facts that decide whether a measurement carries over, as a string that resolves again."""
    attrs = target.attrs
    names = ("mtriple", "mcpu", "mattr", "mfloat-abi", "num-cores", "arch")
    facts = {name: attrs[name] for name in names if name in attrs}
    if from_label(attrs.get("model", "")):  # In TVM's tags it only names a product.
        facts["model"] = attrs["model"]
    if "mattr" in facts:
        facts["mattr"] = ",".join(sorted(facts["mattr"]))
    if "mtriple" in facts:
        machine, *system = facts["mtriple"].split("-")
        if "linux" in system:  # The vendor field says only who built the compiler.
            facts["mtriple"] = "-".join([machine, *system[system.index("linux") :]])
    return " ".join([target.kind.name, *(f"-{k}={v}" for k, v in facts.items() if v != "")])


def keys_that_suit(key: str) -> list[str]:
    """Whose records a target may use, under today's name for it first.

    Hopper may use those that leave out its own instructions, and this machine those that it tuned
    when less was asked of it.
    """
    if not (cores := re.search(r"^llvm .* -num-cores=(\d+)", key)):
        return [key, key.replace(HOPPER, _PLAIN_HOPPER)]
    own = _own_keys(int(cores[1]))
    return own if key in own else [key]


@cache
def _own_keys(cores: int) -> list[str]:
    common = {"kind": "llvm", "mtriple": codegen.llvm_get_system_triple(), "num-cores": cores}
    return [target_key(Target(common | facts)) for facts in (host_facts(), first_host_facts())]


def without_hoppers_own(target: Target) -> Target:
    is_hopper = target.attrs.get("arch") == HOPPER
    return Target(target_config(target) | {"arch": _PLAIN_HOPPER}) if is_hopper else target


def _parse(text: str) -> Target | dict[str, Any]:
    if text in BOARDS:
        return BOARDS[text]
    try:
        kind, *options = shlex.split(text) or [""]
        if text.startswith("{"):
            return dict(json.loads(text))
        if kind not in Target.list_kinds():
            return Target(text)  # A tag.
    except (ValueError, RuntimeError, TypeError) as error:
        raise SchedlibError(
            f"Unknown target {text!r}. Give a kind with options ('llvm -mcpu=znver3', "
            f"'cuda -arch=sm_80'), one of TVM's tags, or one of {', '.join(BOARDS)}."
        ) from error
    config: dict[str, Any] = {"kind": kind}
    types = TargetKind.options_from_name(kind)
    while options:
        name, equals, value = options.pop(0).lstrip("-").partition("=")
        if not equals:
            value = options.pop(0) if options and not options[0].startswith("-") else "1"
        config[name] = _option_value(value, types.get(name, "str"))
    return config


def _option_value(text: str, option_type: str) -> Any:
    if option_type.startswith("Array"):
        return text.split(",")
    if option_type == "bool":
        return text.lower() in ("1", "true")
    return int(text) if option_type == "int" and text.isdigit() else text


def _make_target(config: dict[str, Any]) -> Target:
    if config.get("mcpu") == "native":
        here, asked = host_facts(), config.get("mattr")
        config |= here | ({"mattr": [*here.get("mattr", []), *asked]} if asked else {})
    if config.get("kind") == "cuda" and "arch" not in config:
        gpu = tvm.cuda(0)
        arch = f"sm_{gpu.compute_version.replace('.', '')}" if gpu.exist else _ASSUMED_GPU
        config["arch"] = HOPPER if arch == _PLAIN_HOPPER else arch
    if config.get("kind") == "metal":  # TVM would share sums among 16 threads, which some lack.
        config.setdefault("thread_warp_size", 1)
    try:
        _check_llvm_names(config)
        return Target(config)
    except FAULTS as error:
        raise SchedlibError(f"Bad target {config}: {summarize(error)}") from error


def _check_llvm_names(config: Mapping[str, Any]) -> None:
    """LLVM crashes on an unknown architecture, and quietly ignores an unknown CPU or feature."""
    if isinstance(host := config.get("host"), Mapping):
        _check_llvm_names(host)
    if config.get("kind") != "llvm":
        return
    triple = str(config.get("mtriple", codegen.llvm_get_system_triple()))
    if architecture(triple) not in list(codegen.llvm_get_targets()):
        raise SchedlibError(
            f"LLVM knows no architecture for -mtriple {triple!r}. One that it knows is "
            "aarch64-linux-gnu."
        )
    cpu = config.get("mcpu", "generic")
    if cpu != "generic" and not codegen.llvm_is_valid_cpu(cpu, triple):
        raise SchedlibError(
            f"LLVM knows no CPU {cpu!r} for {triple}. Check -mcpu, "
            "and give -mtriple for another architecture."
        )
    if (abi := config.get("mfloat-abi", "hard")) not in ("hard", "soft"):
        raise SchedlibError(f"-mfloat-abi must be hard or soft, not {abi!r}.")
    features = config.get("mattr", [])
    for feature in map(str, features if isinstance(features, list | tuple) else []):
        if not feature.startswith(("+", "-")) or not _is_feature(feature[1:], triple):
            raise SchedlibError(
                f"LLVM knows no feature {feature!r} for {triple}. Each in -mattr looks like "
                "+avx2 or -neon."
            )


def _is_feature(name: str, triple: str) -> bool:
    return name in features_of(triple, "generic", (f"+{name}",))


def _complete_cpu(config: dict[str, Any]) -> None:
    native = is_native(config["mtriple"])
    if native:
        use_all_cores()  # A kernel may be about to run, under another mask than at import.
    if native and "mcpu" not in config and "mattr" not in config:
        config |= host_facts() | config
    config.setdefault("num-cores", thread_count() if native else _ASSUMED_BOARD_CORES)
    if not 1 <= config["num-cores"] <= _MOST_CORES:
        raise SchedlibError(
            f"num-cores must be at least 1 and at most {_MOST_CORES}, not {config['num-cores']}."
        )
