"""Taking a user's module apart into functions, and putting it together again."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import TypeAlias

from tvm import ir, relax, tirx

from schedlib.analysis.edits import substitute
from schedlib.analysis.ir import is_scheduled, prim_funcs
from schedlib.analysis.tunability import symbols_of
from schedlib.base.errors import SchedlibError
from schedlib.base.options import Selection

ModuleLike: TypeAlias = ir.IRModule | tirx.PrimFunc


def as_module(mod: ModuleLike) -> ir.IRModule:
    if isinstance(mod, ir.IRModule):
        return mod
    if isinstance(mod, tirx.PrimFunc | relax.Function):
        name = str(mod.attrs.get("global_symbol", "main"))
        return ir.IRModule({name: mod.with_attr("global_symbol", name)})
    raise SchedlibError(
        f"mod must be an IRModule or a PrimFunc, not {type(mod).__name__}. "
        "Make one with te.create_prim_func, TVMScript or a Relax frontend."
    )


def is_model(mod: ir.IRModule) -> bool:
    return "main" in mod and isinstance(mod["main"], relax.Function)


def select(mod: ir.IRModule, functions: Selection) -> dict[str, tirx.PrimFunc]:
    """The PrimFuncs that some names or globs choose; all of them for None."""
    available = prim_funcs(mod)
    if functions is None:
        return available
    is_many = isinstance(functions, Iterable) and not isinstance(functions, str)
    patterns = list(functions) if is_many else [functions]
    chosen: set[str] = set()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise SchedlibError(f"functions must be names or globs, not {type(pattern).__name__}.")
        matched = {name for name in available if name == pattern or fnmatchcase(name, pattern)}
        if not matched:
            names = ", ".join(available) or "none"
            raise SchedlibError(f"No function matches {pattern!r}. The module has: {names}.")
        chosen |= matched
    return {name: func for name, func in available.items() if name in chosen}


def unscheduled_only(functions: Mapping[str, tirx.PrimFunc]) -> dict[str, tirx.PrimFunc]:
    return {name: func for name, func in functions.items() if not is_scheduled(func)}


def with_functions(mod: ir.IRModule, functions: Mapping[str, ir.BaseFunc]) -> ir.IRModule:
    result = mod.clone()
    for name, func in functions.items():
        result[result.get_global_var(name)] = func
    return result


def transplant(body: tirx.Stmt, source: tirx.PrimFunc, host: tirx.PrimFunc) -> tirx.Stmt:
    """A body of `source`'s, on the parameters and symbols of its twin. `source` may be static."""
    names = ([*func.params, *symbols_of(func)] for func in (source, host))
    changed = {old: new for old, new in zip(*names, strict=False) if not old.same_as(new)}
    return substitute(body, changed)
