"""A function as the database knows it: by what it computes, under no name."""

import base64
import hashlib
import json
from dataclasses import dataclass
from functools import cached_property

import msgspec
import tvm_ffi
from tvm import ir, tirx

from schedlib.analysis.ir import dtype_of, find, prim_funcs, static
from schedlib.analysis.tunability import symbols_of
from schedlib.base.errors import summarize
from schedlib.database.lines import Line, LineFile

_LINE = msgspec.json.Decoder(tuple[str, str])
_LENGTH_BYTES = 8  # TVM puts a length ahead of the text that it encodes.
Signature = tuple[tuple[str, tuple[int | None, ...]], ...]


@dataclass(frozen=True, eq=False)
class Workload:
    func: tirx.PrimFunc
    line: bytes
    digest: str  # of the serialized function, so it is the same in every process

    @classmethod
    def of(cls, func: tirx.PrimFunc) -> "Workload":
        """In the form that stock MetaSchedule gives a function, so that it finds ours too."""
        bare = _bare(func).with_attr({"global_symbol": "main", "tirx.noalias": True})
        bare = bare.with_attr("s_tir", True) if "s_tir" in func.attrs else bare
        mod = ir.IRModule({"main": bare})
        graph = ir.save_json(mod).encode()
        payload = base64.b64encode(len(graph).to_bytes(_LENGTH_BYTES, "little") + graph).decode()
        shash = str(tvm_ffi.structural_hash(mod) % 2**64)
        line = json.dumps([shash, payload], separators=(",", ":")).encode()
        return cls(bare, line, _digest(payload))

    @cached_property
    def key(self) -> tvm_ffi.StructuralKey:
        return key_of(self.func)

    @cached_property
    def signature(self) -> Signature:
        buffers = [param for param in self.func.params if tirx.is_buffer_var(param)]
        return tuple((dtype_of(b), tuple(map(static, b.ty.shape))) for b in buffers)


def key_of(func: tirx.PrimFunc) -> tvm_ffi.StructuralKey:
    """Equal for functions that differ only in names, attributes, or the width of their indices."""
    func = _bare(func)
    if _only_indices_are_wide(func):
        func = tirx.transform.ForceNarrowIndexToInt32()(ir.IRModule({"main": func}))["main"]
    return tvm_ffi.StructuralKey(func)


def digest_of(line: Line) -> str | None:
    try:
        return _digest(_LINE.decode(line.text)[1])
    except (ValueError, msgspec.DecodeError, RecursionError):
        return None


def read_workload(file: LineFile, line: Line) -> Workload | None:
    fields = file.decode(line, _LINE, "a workload")
    if fields is None:
        return None
    try:
        graph = base64.b64decode(fields[1], validate=True)[_LENGTH_BYTES:]
        file.check_depth(line.number, graph)
        mod = ir.load_json(graph.decode())
        (func,) = prim_funcs(mod).values()
    except (ValueError, TypeError, RuntimeError, LookupError, AttributeError) as error:
        file.skip(line.number, f"it holds no function that this TVM can read ({summarize(error)})")
        return None
    return Workload(func, line.text, _digest(fields[1]))


def _bare(func: tirx.PrimFunc) -> tirx.PrimFunc:
    return tirx.PrimFunc(func.params, func.body, ret_type=ir.TupleType([]))


def _only_indices_are_wide(func: tirx.PrimFunc) -> bool:
    if not all(map(tirx.is_buffer_var, func.params)) or symbols_of(func):
        return False
    values = [var for var in find(func, ir.Var) if tirx.is_buffer_var(var)]
    values += [side for cast in find(func, tirx.Cast) for side in (cast, cast.value)]
    if any(dtype_of(value).endswith("int64") for value in values):
        return False
    return all(abs(number.value) < 2**31 for number in find(func, tirx.IntImm))


def _digest(payload: str) -> str:
    return hashlib.sha256(payload.encode()).hexdigest()[:16]
