"""What a compiled library says about itself, as JSON from a function that runs no kernel."""

from typing import Any

import msgspec
from tvm import ir, relax
from tvm.target import Target

from schedlib.analysis.ir import find, op_name, static
from schedlib.base import signature
from schedlib.graph.rewriter import is_constant, shape_of
from schedlib.target.features import needed_features
from schedlib.target.resolve import is_cpu

FUNCTION = "schedlib_manifest"


class TensorSpec(msgspec.Struct, frozen=True):
    """An input or output. A string in `shape` is an open dimension; None is not known."""

    name: str
    shape: tuple[int | str, ...] | None
    dtype: str | None


class Manifest(msgspec.Struct, frozen=True):
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    limits: dict[str, tuple[int, int | None]]  # the least and the most of an open dimension
    constant_outputs: list[int]  # These are the library's own memory.
    device_type: int
    features: list[str]
    in_place: list[tuple[int, int]] = []  # (an input that is updated, the output that returns it)


def with_manifest(mod: ir.IRModule, target: Target) -> ir.IRModule:
    if "main" not in mod or not isinstance(mod["main"], relax.Function):
        return mod
    text = ir.StringImm(msgspec.json.encode(_describe(mod["main"], target)).decode())
    builder = relax.BlockBuilder(mod)
    function = relax.Function([], builder.normalize(relax.SeqExpr([], text)))
    builder.update_func(ir.GlobalVar(FUNCTION), function.with_attr("global_symbol", FUNCTION))
    return builder.get()


def _describe(main: relax.Function, target: Target) -> Manifest:
    bound = {binding.var: binding.value for binding in find(main.body, relax.Binding)}
    results = list(_leaves(main.body.body, main.body.body.ty, bound))
    input_names = main.attrs.get(signature.INPUT_NAMES, [])
    if len(input_names) != len(main.params):
        input_names = [param.name for param in main.params]
    output_names = main.attrs.get(signature.OUTPUT_NAMES, [])
    if len(output_names) != len(results):
        output_names = [f"output_{position}" for position in range(len(results))]
    labels: dict[ir.Var, str] = {}

    def label(extent: ir.Expr) -> int | str:
        """Two symbols may share a name, and still differ."""
        if (size := static(extent)) is not None:
            return size
        if not isinstance(extent, ir.Var):
            return "?"
        if extent not in labels:
            is_taken = extent.name in labels.values() or extent.name in ("", "?")
            labels[extent] = f"{extent.name}#{len(labels)}" if is_taken else str(extent.name)
        return labels[extent]

    def spec(name: str, ty: ir.Type) -> TensorSpec:
        if not isinstance(ty, relax.TensorType):
            return TensorSpec(str(name), None, None)
        shape = shape_of(relax.Var("", ty))
        dtype = None if ty.dtype is None else str(ty.dtype)
        return TensorSpec(str(name), None if shape is None else tuple(map(label, shape)), dtype)

    most = {str(n): (0, int(x)) for n, x in main.attrs.get("tir_var_upper_bound", {}).items()}
    ranges = main.attrs.get(signature.LIMITS, {})
    limits = {str(n): (int(r[0]), int(r[1]) if len(r) > 1 else None) for n, r in ranges.items()}
    return Manifest(
        inputs=[spec(name, p.ty) for name, p in zip(input_names, main.params, strict=True)],
        outputs=[spec(name, ty) for name, (_, ty) in zip(output_names, results, strict=True)],
        limits=most | limits,
        constant_outputs=[i for i, (value, _) in enumerate(results) if is_constant(value)],
        device_type=int(target.get_target_device_type()),
        features=needed_features(target) if is_cpu(target) else [],
        in_place=[(int(i), int(o)) for i, o in main.attrs.get(signature.IN_PLACE, [])],
    )


def _leaves(value: Any, ty: ir.Type, bound: dict[ir.Var, ir.Expr]) -> Any:
    """The (source, type) of each result, with tuples flattened and views seen through."""
    while (isinstance(value, ir.Var) and value in bound) or op_name(value) == "reshape":
        value = bound[value] if isinstance(value, ir.Var) else value.args[0]
    if not isinstance(ty, relax.TupleType):
        yield value, ty
        return
    for position, field in enumerate(ty.fields):
        yield from _leaves(
            value.fields[position] if isinstance(value, ir.Tuple) else None, field, bound
        )
