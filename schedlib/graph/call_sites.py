"""How a module's Relax functions call its PrimFuncs: how often, and on which constants."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np
import tvm
from tvm import ir, relax, tirx

from schedlib.analysis.ir import find, op_name, prim_funcs
from schedlib.base import ffi
from schedlib.graph.rewriter import Graph, is_constant, rewrite_graph, with_arguments


def count_calls(mod: ir.IRModule) -> tuple[dict[str, int], dict[str, list[int]]]:
    """For each PrimFunc: its calls, and if no one else can call it, its constant parameters."""
    sites, counts, constants = _sites(mod), {}, {}
    for name, func in prim_funcs(mod).items():
        calls, counts[name] = sites[name], max(len(sites[name]), 1)
        is_known = all(call is not None for call in calls) and "global_symbol" not in func.attrs
        operands = zip(*(call.args[1].fields for call in calls if is_known), strict=True)
        constants[name] = [i for i, values in enumerate(operands) if all(map(_is_fixed, values))]
    return counts, constants


def convert_constants(
    mod: ir.IRModule,
    functions: Mapping[str, tirx.PrimFunc],
    convert: Callable[[str, int, tvm.runtime.Tensor], tvm.runtime.Tensor],
) -> ir.IRModule:
    """A module with `functions` in place of their namesakes, called on converted constants.

    `convert` takes a function's name, a parameter's position and its value.
    """
    if not functions:
        return mod
    convert = cache(convert)  # Tensors hash by identity, so tied weights are converted once.
    # A global variable holds its function's type, and the user's module shares the old ones.
    variables = {name: ir.GlobalVar(name) for name in functions}
    for name, variable in variables.items():
        ffi.set_type(variable, functions[name].ty)

    def pass_converted(_: Graph, call: Any) -> ir.Expr | None:
        name = call.args[0].name_hint if op_name(call) == "call_tir" else ""
        if name not in functions:
            return None
        operands = list(call.args[1].fields)
        for position, operand in enumerate(operands):
            if is_constant(operand):
                value = convert(name, position, operand.value)
                operands[position] = relax.const(value, str(value.dtype))
        return with_arguments(call, [variables[name], ir.Tuple(operands), *call.args[2:]])

    mod = rewrite_graph(mod, pass_converted)
    for name, variable in variables.items():
        del mod[mod.get_global_var(name)]
        mod[variable] = functions[name]
    return mod


def _is_fixed(value: ir.Expr) -> bool:
    """A lone NaN does not count, so that finishing may take a constant scalar for a number."""
    if not is_constant(value):
        return False
    return math.prod(value.value.shape) != 1 or not np.isnan(value.value.numpy()).any()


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
