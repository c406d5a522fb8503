"""How a module's Relax functions call its PrimFuncs: how often, and on which constants."""

from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
import tvm
from tvm import ir, relax, tirx

from schedlib.analysis.ir import find, op_name, prim_funcs
from schedlib.finishing.constants import hoist_packing
from schedlib.graph.rewriter import Graph, is_constant, rewrite_graph, with_arguments


def call_counts(mod: ir.IRModule) -> dict[str, int]:
    sites = _sites(mod)
    return {name: max(len(sites[name]), 1) for name in prim_funcs(mod)}


def constant_parameters(mod: ir.IRModule) -> dict[str, list[int]]:
    """For each PrimFunc that only this module can call, the parameters that are always constant."""
    sites = _sites(mod)

    def constants(name: str, func: tirx.PrimFunc) -> list[int]:
        calls = sites[name]
        if not calls or any(call is None for call in calls) or "global_symbol" in func.attrs:
            return []
        by_position = zip(*(call.args[1].fields for call in calls), strict=True)
        return [i for i, values in enumerate(by_position) if all(map(is_constant, values))]

    return {name: constants(name, func) for name, func in prim_funcs(mod).items()}


def pack_constants(
    mod: ir.IRModule, scheduled: Mapping[str, tirx.PrimFunc]
) -> tuple[ir.IRModule, dict[str, tirx.PrimFunc]]:
    """A module whose calls pass packed constants, and the functions that now take those."""
    constants = constant_parameters(mod)
    hoisted = {name: hoist_packing(func, constants[name]) for name, func in scheduled.items()}
    packers = {
        f"pack_{index}_{position}": packer
        for index, entry in enumerate(hoisted.values())
        for position, packer in entry.packers.items()
    }
    functions = {name: entry.func for name, entry in hoisted.items()}
    if not packers:
        return mod, functions
    exported = {name: func.with_attr("global_symbol", name) for name, func in packers.items()}
    # Each runs once, so the time to optimize it would never be won back.
    host = tvm.target.Target({"kind": "llvm", "opt-level": 1})
    library = tvm.compile(ir.IRModule(exported), host)
    indices = {name: index for index, name in enumerate(hoisted)}

    @cache  # Tensors hash by identity, so tied weights are packed once.
    def packed(name: str, position: int, value: tvm.runtime.Tensor) -> ir.Expr:
        result = tvm.runtime.tensor(np.zeros(*hoisted[name].packed_type(position)))
        library[f"pack_{indices[name]}_{position}"](value, result)
        return relax.const(result, str(result.dtype))

    # A global variable holds its function's type, and the user's module shares the old ones.
    changed = {name: ir.GlobalVar(name) for name, entry in hoisted.items() if entry.packers}
    for name, variable in changed.items():
        relax.expr._update_type(variable, functions[name].ty)

    def pass_packed(_: Graph, call: Any) -> ir.Expr | None:
        name = call.args[0].name_hint if op_name(call) == "call_tir" else None
        if name not in changed:
            return None
        operands = [
            packed(name, position, value.value) if position in hoisted[name].packers else value
            for position, value in enumerate(call.args[1].fields)
        ]
        return with_arguments(call, [changed[name], ir.Tuple(operands), *call.args[2:]])

    mod = rewrite_graph(mod, pass_packed)
    for name, variable in changed.items():
        del mod[mod.get_global_var(name)]
        mod[variable] = functions[name]
    return mod, functions


def _sites(mod: ir.IRModule) -> dict[str, list[Any]]:
    """Each use of each function: its `call_tir`, or None for a use of any other kind."""
    sites: dict[str, list[Any]] = defaultdict(list)
    for func in mod.functions.values():
        if not isinstance(func, relax.Function | tirx.PrimFunc):
            continue
        calls = [call for call in find(func.body, ir.Call) if op_name(call) == "call_tir"]
        plain = [call for call in calls if isinstance(call.args[1], ir.Tuple)]
        unexplained = [use.name_hint for use in find(func.body, ir.GlobalVar)]
        for call in plain:
            sites[call.args[0].name_hint].append(call)
            unexplained.remove(call.args[0].name_hint)
        for name in unexplained:
            sites[name].append(None)
    return sites
