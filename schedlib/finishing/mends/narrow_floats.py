"""bfloat16 and float8 on a CPU: bits in memory, and float32 everywhere else.

TVM does the same late in its build, but loses values that are bound to a name, drops a cast to
such a type and back, and reads float8's zero, subnormals and NaN as other numbers.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
from tvm import ir, tirx
from tvm_ffi import StructuralKey

from schedlib.analysis.edits import rewrite, sequence, substitute, without_prefetches
from schedlib.analysis.effects import BINARY, has_hidden_accesses
from schedlib.analysis.ir import bytes_of, dtype_of, find, op_name
from schedlib.analysis.loops import let
from schedlib.base import marks

NARROW_FLOATS = frozenset(
    ["bfloat16"]
    + [f"float8_{x}" for x in ("e4m3fn", "e5m2", "e4m3", "e3m4")]
    + [f"float8_{x}fnuz" for x in ("e4m3", "e5m2", "e4m3b11")]
)
_TYPED = (*BINARY, tirx.Cast, tirx.Select, tirx.FloatImm, tirx.Let, ir.Call, ir.TensorLoad)
_MANTISSA, _BIAS, _INFINITY = 23, 127, 0x7F800000  # of float32


def has_narrow_floats(func: tirx.PrimFunc) -> bool:
    """Whether it has some, and all in plain loads, stores and arithmetic of single numbers."""
    if not any(map(_is_narrow, find(func.body, (ir.TensorLoad, tirx.Cast, tirx.FloatImm)))):
        return False
    return not has_hidden_accesses(without_prefetches(func.body)) and _is_plain(
        func.body, func.params
    )


def compute_in_float32(body: tirx.Stmt, params: Sequence[ir.Var]) -> tirx.Stmt:
    """Values are rounded where they are cast or leave the function. `body` is plain loops."""
    if not any(map(_is_narrow, find(body, _TYPED))) or not _is_plain(body, params):
        return body
    views = {param: _view(param) for param in params if _is_narrow(param)}
    kept = {buffer: _view(buffer) for buffer in _read_by_instructions(body) - views.keys()}
    declared, views = list(views.items()), views | kept
    renamed: dict[ir.Var, ir.Var] = {}  # scratch buffers and bound variables
    encoded: dict[tuple[StructuralKey, str], ir.Expr] = {}  # so that a copy only moves bits

    def decode(bits: ir.Expr, dtype: str) -> ir.Expr:
        value = _format(dtype).decode(bits)
        encoded[StructuralKey(value), dtype] = bits
        return value

    def encode(value: ir.Expr, dtype: str) -> ir.Expr:
        known = encoded.get((StructuralKey(value), dtype))
        return _format(dtype).encode(value.astype("float32")) if known is None else known

    def widen(node: Any) -> Any:
        """Its operands are widened already, and its own type is still the old one."""
        if isinstance(node, tirx.BufferStore):
            if node.buffer not in views:
                return node
            bits = encode(node.value, dtype_of(node.buffer))
            return tirx.BufferStore(views[node.buffer], bits, node.indices)
        if op_name(node) in ("address_of", "reinterpret") and not _is_narrow(node):
            keys = ((StructuralKey(node.args[0]), dtype) for dtype in NARROW_FLOATS)
            bits = next((encoded[key] for key in keys if key in encoded), None)
            return node if bits is None else ir.Call(node.op, [bits], ret_ty=node.ty)
        if node in views or not _is_narrow(node):
            return node
        dtype = dtype_of(node)
        if isinstance(node, ir.Var):
            return renamed.setdefault(node, _widened(node))
        if isinstance(node, ir.TensorLoad):
            if node.source not in views:
                return tirx.BufferLoad(node.source, node.indices)
            return decode(tirx.BufferLoad(views[node.source], node.indices), dtype)
        if isinstance(node, tirx.Cast):
            return decode(encode(node.value, dtype), dtype)
        if op_name(node) == "reinterpret":
            return decode(tirx.reinterpret(_format(dtype).word, node.args[0]), dtype)
        return _as_float32(node)

    def bits_first(call: ir.Call) -> ir.Expr:
        """A cast marks which type's bits are wanted, as the operand is about to lose its type."""
        if op_name(call) != "reinterpret" or not _is_narrow(value := call.args[0]):
            return call
        return ir.Call(call.op, [tirx.Cast(value.ty, value)], ret_ty=call.ty)

    body = rewrite(rewrite(body, ir.Call, bits_first), (*_TYPED, ir.Var, tirx.BufferStore), widen)
    declarations = [
        tirx.DeclBuffer(view, data=tirx.reinterpret(tirx.buffer_data_pointer_type(view), p.data))
        for p, view in declared
    ]
    return sequence([*declarations, substitute(body, kept)])


def with_float32_for(func: tirx.PrimFunc, dtypes: Collection[str]) -> tirx.PrimFunc:
    """The same arithmetic with nothing rounded to `dtypes`, not even its parameters."""
    renamed: dict[ir.Var, ir.Var] = {}

    def widen(node: Any) -> Any:
        if op_name(node) == "reinterpret":  # Its bits are the point, so here it is rounded.
            source = next((d for d in dtypes if bytes_of(d) == bytes_of(dtype_of(node))), None)
            if _has_type(node, dtypes):
                return node.astype("float32")
            is_widened = source and dtype_of(node.args[0]) == "float32"
            return tirx.reinterpret(node.ty, node.args[0].astype(source)) if is_widened else node
        if not _has_type(node, dtypes):
            return node
        if isinstance(node, ir.Var):
            return renamed.setdefault(node, _widened(node))
        if isinstance(node, ir.TensorLoad):
            return tirx.BufferLoad(node.source, node.indices)
        return node.value.astype("float32") if isinstance(node, tirx.Cast) else _as_float32(node)

    params, body = rewrite([func.params, func.body], (*_TYPED, ir.Var), widen)
    return tirx.PrimFunc(params, body, func.ret_type, func.attrs)


def _as_float32(node: Any) -> ir.Expr:
    """An operation whose operands have become float32, with its own type to match."""
    if isinstance(node, tirx.FloatImm):
        return tirx.FloatImm("float32", node.value)
    if isinstance(node, tirx.Select):
        return tirx.Select(node.condition, node.true_value, node.false_value)
    if isinstance(node, tirx.Let):
        return tirx.Let(node.var, node.value, node.body)
    if isinstance(node, ir.Call):
        return ir.Call(node.op, node.args, node.attrs, ret_ty="float32")
    return type(node)(node.a, node.b)


@dataclass(frozen=True)
class _Format:
    """A sign, an exponent and a mantissa. The last four are bit patterns."""

    bits: int
    mantissa: int
    bias: int
    largest: int
    overflow: int
    nan: int
    negative_zero: int

    @property
    def word(self) -> str:
        return f"uint{self.bits}"

    def decode(self, bits: ir.Expr) -> ir.Expr:
        if self.bias == _BIAS:
            return tirx.reinterpret("float32", bits.astype("uint32") << _u(32 - self.bits))
        return let(bits.astype("uint32"), self._value_of)

    def _value_of(self, code: ir.Expr) -> ir.Expr:
        sign, size = code >> _u(self.bits - 1) << _u(31), code & _u(2 ** (self.bits - 1) - 1)
        normal = (size << _u(_MANTISSA - self.mantissa)) + _u((_BIAS - self.bias) << _MANTISSA)
        small = _bits(size.astype("int32").astype("float32") * self._least)
        value = tirx.Select(size < _u(1 << self.mantissa), small, normal)
        is_nan = size > _u(self.largest) if self.negative_zero else code == _u(self.nan)
        value = tirx.Select(is_nan, _u(_INFINITY | 1 << (_MANTISSA - 1)), value)
        if self.overflow != self.nan:
            value = tirx.Select(size == _u(self.overflow), _u(_INFINITY), value)
        return tirx.reinterpret("float32", value | sign)

    def encode(self, value: ir.Expr) -> ir.Expr:
        """To the nearest, and a tie to the even one."""
        dropped = _MANTISSA - self.mantissa

        def rounded(whole: ir.Expr) -> ir.Expr:
            sign, size = whole >> _u(31) << _u(self.bits - 1), whole & _u(2**31 - 1)
            half = (size >> _u(dropped) & _u(1)) + _u(2 ** (dropped - 1) - 1)
            code = size + half >> _u(dropped)
            if self.bias != _BIAS:
                # Added to this, a subnormal is rounded by the adder and lands in the low bits.
                offset = self._least * tirx.const(2**_MANTISSA, "float32")
                small = _bits(tirx.reinterpret("float32", size) + offset) & _u(2**_MANTISSA - 1)
                code = tirx.Min(code, _u(self.largest + 1 + self._rebias)) - _u(self._rebias)
                is_small = size < _u((_BIAS - self.bias + 1) << _MANTISSA)
                code = tirx.Select(is_small, small, code)
            code = tirx.Select(size > _u(_INFINITY), _u(self.nan), code)
            if not self.negative_zero:
                return let(code, lambda c: tirx.Select(c == _u(0), c, c | sign))
            return code | sign

        return let(_bits(value), rounded).astype(self.word)

    @property
    def _least(self) -> ir.Expr:
        return tirx.const(2.0 ** (1 - self.bias - self.mantissa), "float32")

    @property
    def _rebias(self) -> int:
        return (_BIAS - self.bias) << self.mantissa


@cache
def _format(dtype: str) -> _Format:
    limits = ml_dtypes.finfo(dtype)
    special = np.float32([limits.max, np.inf, np.nan, -0.0]).astype(dtype)
    codes = special.view(f"uint{limits.bits}").tolist()
    return _Format(limits.bits, limits.nmant, 1 - limits.minexp, *codes)


def _read_by_instructions(body: tirx.Stmt) -> set[ir.Var]:
    """The buffers whose bits a micro-kernel takes as they are."""
    groups = [loop for loop in find(body, tirx.For) if marks.DOT in loop.annotations]
    return {load.source for load in find(groups, ir.TensorLoad) if _is_narrow(load)}


def _is_plain(body: tirx.Stmt, params: Sequence[ir.Var]) -> bool:
    """No narrow scalar parameter, no second view of a buffer, and no vector of its own."""
    if any(_is_narrow(param) and not tirx.is_buffer_var(param) for param in params):
        return False
    return not find(body, (tirx.DeclBuffer, tirx.Ramp, tirx.Broadcast))


def _is_narrow(node: Any) -> bool:
    return _has_type(node, NARROW_FLOATS)


def _has_type(node: Any, dtypes: Collection[str]) -> bool:
    has_number = tirx.is_buffer_var(node) or isinstance(node.ty, ir.PrimType)
    return has_number and dtype_of(node) in dtypes


def _view(param: ir.Var) -> ir.Var:
    layout = param.ty
    return tirx.decl_buffer(
        layout.shape,
        _format(dtype_of(param)).word,
        param.name,
        scope=param.scope(),
        strides=layout.strides,
        elem_offset=layout.elem_offset,
        data_alignment=layout.data_alignment,
    )


def _widened(var: ir.Var) -> ir.Var:
    if tirx.is_buffer_var(var):
        return tirx.decl_buffer(var.ty.shape, "float32", var.name, scope=var.scope())
    return ir.Var(var.name, "float32")


def _bits(value: ir.Expr) -> ir.Expr:
    return tirx.reinterpret("uint32", value)


def _u(value: int) -> ir.Expr:
    return tirx.const(value, "uint32")
