"""`tvm.compile`, one function at a time."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

import tvm
from tvm import ir, relax, tirx
from tvm.target import Target

from schedlib.analysis.ir import find, perfect_nest, prim_funcs, static, variables
from schedlib.base import ffi, marks
from schedlib.building.assembly import NAME, Assembly, can_link, link
from schedlib.building.once import Job, make_all
from schedlib.building.whole import build_module, is_watched, passes_for, without_passes

_ENTRY = "tirx.is_entry_func"
_FEW_STEPS = 2**18  # They take a millisecond or two even as unoptimized code.


def builds_in_parts(mod: ir.IRModule, target: Target) -> bool:
    """Then every reshape is a view."""
    return bool(prim_funcs(mod)) and can_link(target) and _stand_alone(mod) and not is_watched()


def build_in_parts(
    mod: ir.IRModule, target: Target, vector_math: bool, trusted: Collection[str] = ()
) -> tvm.runtime.Executable:
    """A model may have no operator left but reshapes."""
    functions = prim_funcs(mod)
    if not builds_in_parts(mod, target):
        return build_module(mod, target, vector_math)
    if len(functions) == len(mod.functions):
        public = {str(f.attrs["global_symbol"]): f for f in functions.values() if _is_public(f)}
        if len(public) < len(functions):
            return build_module(mod, target, vector_math)
        return tvm.runtime.Executable(build_functions(public, target, named=public))
    skipped = ["LegalizeOps"]  # It would make loops of each reshape.
    if _is_planned(mod):
        skipped.append("KillAfterLastUse")  # It would double the bytecode, and save nothing.
    with target, without_passes(*skipped):
        lowered = relax.get_pipeline("default")(mod)
    kernels = {str(f.attrs["global_symbol"]): f for f in prim_funcs(lowered).values()}
    named = [str(f.attrs["global_symbol"]) for f in functions.values() if _is_public(f)]
    library = build_functions(kernels, target, named, trusted)
    return ffi.link_virtual_machine(lowered, library, target)


def build_functions(
    functions: Mapping[str, tirx.PrimFunc],
    target: Target,
    named: Collection[str] = (),
    trusted: Collection[str] = (),
) -> tvm.runtime.Module:
    """Errors of the `named` speak of their own parameters. The `trusted` check no argument."""
    if not can_link(target):
        public = {name: f.with_attr("global_symbol", name) for name, f in functions.items()}
        return tirx.build(ir.IRModule(public), target)
    jobs = {}
    for name, func in functions.items():
        parameters = [param.name for param in func.params if name in named]
        # What a row says of a function, such as its measured time, is no part of its code.
        func = (
            func.without_attr(_ENTRY).without_attr(marks.OUTCOME).with_attr("global_symbol", NAME)
        )
        settings = f"assembly {target} {parameters} {name in trusted}"
        jobs[name] = Job(func, settings, partial(_assembly, func, target, name in trusted))
    entries = [name for name, f in functions.items() if f.attrs.get(_ENTRY) or len(functions) == 1]
    return link(make_all(jobs, Assembly), target, *entries[:1])


def build_for_constants(functions: Sequence[tirx.PrimFunc]) -> list[Callable[..., None]]:
    """To run here and now, on tensors of their own shapes. Each runs once, or a few times."""
    named = {f"for_constants_{index}": func for index, func in enumerate(functions)}
    trusted = [name for name, func in named.items() if not find(func.body, tirx.AssertStmt)]
    kernels: dict[str, Callable[..., None]] = {}
    for level in (0, 1):  # The time to optimize more would never be won back.
        own = {name: func for name, func in named.items() if _is_long(func) == level}
        target = Target({"kind": "llvm", "opt-level": level})
        library = build_functions(own, target, trusted=trusted) if own else {}
        kernels |= {name: library[name] for name in own}
    return [kernels[name] for name in named]


def _is_long(func: tirx.PrimFunc) -> bool:
    def steps(loop: tirx.For) -> int:
        inner = [static(x.extent) or _FEW_STEPS for x in perfect_nest(loop)[0]]
        return math.prod(inner)

    return any(steps(loop) > _FEW_STEPS for loop in find(func.body, tirx.For))


def _assembly(func: tirx.PrimFunc, target: Target, is_trusted: bool) -> Assembly:
    with passes_for([func], checks_arguments=not is_trusted):
        return Assembly.of(tirx.build(ir.IRModule({NAME: func}), target))


def _is_planned(mod: ir.IRModule) -> bool:
    """Whether TVM can plan all of a model's memory: one graph, of fixed shapes and plain calls."""
    calls = find([f for f in mod.functions.values() if isinstance(f, relax.Function)], ir.Call)
    has_branches = any(isinstance(call.op, ir.GlobalVar) for call in calls)
    return not has_branches and not variables([call.ty for call in calls])


def _is_public(func: tirx.PrimFunc) -> bool:
    return "global_symbol" in func.attrs


def _stand_alone(mod: ir.IRModule) -> bool:
    """No function calls another or has its own target, and nothing else is to be linked."""
    if any(name in mod.attrs for name in ("external_mods", "system_lib_prefix")):
        return False
    functions = prim_funcs(mod).values()
    symbols = {str(f.attrs.get("global_symbol", "")) for f in functions} | set(prim_funcs(mod))
    return not any(
        "target" in f.attrs
        or find(f.body, ir.GlobalVar)
        or any(text.value in symbols for text in find(f.body, ir.StringImm))
        for f in functions
    )
