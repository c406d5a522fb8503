"""What a compiled library says about itself, as JSON from a function that runs no kernel."""

from functools import partial
from typing import Any

import msgspec
from tvm import ir, relax, tirx
from tvm.target import Target

from schedlib.analysis.ir import dtype_of, find, op_name, prim_funcs, static
from schedlib.base import marks, signature
from schedlib.base.errors import DoesNotFit
from schedlib.graph.rewriter import is_constant, shape_of
from schedlib.pipeline.lone_function import EXTENTS, LoneFunction, describe_lone
from schedlib.pipeline.modules import is_model, with_functions
from schedlib.target.cpu import cpu_of
from schedlib.target.features import needed_features
from schedlib.target.resolve import is_cpu

FUNCTION = "schedlib_manifest"
Needs = tuple[int, list[str], int | None]  # the type of device, and a CPU's features and cores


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
    cores: int | None = None  # that a CPU's work was divided for
    in_place: list[tuple[int, int]] = []  # (an input that is updated, the output that returns it)
    lone: LoneFunction | None = None  # in a library that holds no model
    has_seed: bool = False  # The last input is one, which a caller of `Model` may leave out.
    unaligned_inputs: list[int] = []  # These need only their elements' alignment.


def with_manifest(
    mod: ir.IRModule, original: ir.IRModule, target: Target, unaligned: list[int]
) -> ir.IRModule:
    """`original` is the module before its schedules."""
    if not is_model(mod):
        return _with_lone_manifest(mod, original, target)
    manifest = _describe(mod["main"], _needs(mod, target), unaligned)
    text = ir.StringImm(msgspec.json.encode(manifest).decode())
    builder = relax.BlockBuilder(mod)
    function = relax.Function([], builder.normalize(relax.SeqExpr([], text)))
    builder.update_func(ir.GlobalVar(FUNCTION), function.with_attr("global_symbol", FUNCTION))
    return builder.get()


def _with_lone_manifest(mod: ir.IRModule, original: ir.IRModule, target: Target) -> ir.IRModule:
    """Its function gives the address of the text. If `load` cannot serve, the text says why."""
    public = {n: f for n, f in prim_funcs(original).items() if "global_symbol" in f.attrs}
    if len(public) != 1 or len(prim_funcs(mod)) < len(mod.functions):
        return mod
    ((name, func),) = public.items()
    try:
        lone, extents = describe_lone(str(func.attrs["global_symbol"]), func)
        contents: Manifest | str = _describe_lone(func, lone, _needs(mod, target))
    except DoesNotFit as reason:
        contents, extents = str(reason), None
    text = tirx.reinterpret("handle", ir.StringImm(msgspec.json.encode(contents).decode()))
    added = {FUNCTION: tirx.PrimFunc([], tirx.Return(text), text.ty), EXTENTS: extents}
    mod = with_functions(mod, {name: mod[name].with_attr("tirx.is_entry_func", True)})
    for symbol, function in added.items():
        if function is not None:
            mod[symbol] = function.with_attr("global_symbol", symbol)
    return mod


def _describe_lone(func: tirx.PrimFunc, lone: LoneFunction, needs: Needs) -> Manifest:
    label = partial(_label, labels={})
    specs: list[TensorSpec] = []
    for position, param in enumerate(func.params):
        shape = param.ty.shape if tirx.is_buffer_var(param) else []
        is_taken = any(spec.name == param.name for spec in specs)
        name = f"{param.name}_{position}" if is_taken else str(param.name)
        specs.append(TensorSpec(name, tuple(map(label, shape)), dtype_of(param)))
    inputs, outputs = ([specs[position] for position in x] for x in (lone.inputs, lone.outputs))
    return Manifest(inputs, outputs, {}, [], *needs, lone=lone)


def _needs(mod: ir.IRModule, target: Target) -> Needs:
    asked = {str(name) for f in prim_funcs(mod).values() for name in f.attrs.get(marks.NEEDS, [])}
    device_type = int(target.get_target_device_type())
    if not is_cpu(target):
        return device_type, [], None
    return device_type, needed_features(target, asked), cpu_of(target).cores


def _label(extent: ir.Expr, labels: dict[ir.Var, str]) -> int | str:
    """Two symbols may share a name, and still differ."""
    if (size := static(extent)) is not None:
        return size
    if not isinstance(extent, ir.Var):
        return "?"
    if extent not in labels:
        is_taken = extent.name in labels.values() or extent.name in ("", "?")
        labels[extent] = f"{extent.name}#{len(labels)}" if is_taken else str(extent.name)
    return labels[extent]


def _describe(main: relax.Function, needs: Needs, unaligned: list[int]) -> Manifest:
    bound = {binding.var: binding.value for binding in find(main.body, relax.Binding)}
    results = list(_leaves(main.body.body, main.body.body.ty, bound))
    input_names = main.attrs.get(signature.INPUT_NAMES, [])
    if len(input_names) != len(main.params):
        input_names = [param.name for param in main.params]
    output_names = main.attrs.get(signature.OUTPUT_NAMES, [])
    if len(output_names) != len(results):
        output_names = [f"output_{position}" for position in range(len(results))]
    label = partial(_label, labels={})

    def spec(name: str, ty: ir.Type) -> TensorSpec:
        if not isinstance(ty, relax.TensorType):
            return TensorSpec(str(name), None, None)
        shape = shape_of(relax.Var("", ty))
        dtype = None if ty.dtype is None else str(ty.dtype)
        return TensorSpec(str(name), None if shape is None else tuple(map(label, shape)), dtype)

    most = {str(n): (0, int(x)) for n, x in main.attrs.get("tir_var_upper_bound", {}).items()}
    ranges = main.attrs.get(signature.LIMITS, {})
    limits = {str(n): (int(r[0]), int(r[1]) if len(r) > 1 else None) for n, r in ranges.items()}
    device_type, features, cores = needs
    return Manifest(
        inputs=[spec(name, p.ty) for name, p in zip(input_names, main.params, strict=True)],
        outputs=[spec(name, ty) for name, (_, ty) in zip(output_names, results, strict=True)],
        limits=most | limits,
        constant_outputs=[i for i, (value, _) in enumerate(results) if is_constant(value)],
        device_type=device_type,
        features=features,
        cores=cores,
        in_place=[(int(i), int(o)) for i, o in main.attrs.get(signature.IN_PLACE, [])],
        has_seed=bool(main.attrs.get(signature.HAS_SEED, False)),
        unaligned_inputs=unaligned,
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
