"""Replacing a vector of short dot products by the micro-kernel that a schedule chose.

`tensorize` would need padded arrays, and cannot pad a convolution. Here the edges are already
peeled: a short vector is filled up in registers, and a short group stays plain arithmetic.
"""

from dataclasses import dataclass
from functools import reduce

from tvm import ir, tirx

from schedlib.analysis.affine import Affine
from schedlib.analysis.edits import constant_like, rewrite, sequence, substitute
from schedlib.analysis.ir import dtype_of, find, op_name, perfect_nest, static, variables
from schedlib.analysis.packed_words import MIDDLE, NibbleProduct
from schedlib.base import marks
from schedlib.finishing.loops import with_body
from schedlib.intrinsics import dot_products as dots
from schedlib.intrinsics.micro_kernels import MICRO_KERNELS, MicroKernel


@dataclass(frozen=True)
class Dot:
    """A vectorized loop around one whole group of a micro-kernel."""

    kernel: MicroKernel
    lane: ir.Var
    k: ir.Var
    count: int  # of lanes
    sums: ir.TensorLoad
    operands: list[ir.TensorLoad]

    @classmethod
    def of(cls, vector: tirx.For) -> "Dot | None":
        group = vector.body
        if vector.kind != tirx.ForKind.VECTORIZED or not isinstance(group, tirx.For):
            return None
        kernel = MICRO_KERNELS.get(str(group.annotations.get(marks.DOT)))
        is_one_store = isinstance(group.body, tirx.BufferStore)
        if not kernel or static(group.extent) != kernel.group or not is_one_store:
            return None
        sums, *operands = find(group.body.value, ir.TensorLoad)
        operands.sort(key=lambda load: vector.loop_var in variables(load.indices))
        return cls(kernel, vector.loop_var, group.loop_var, vector.extent.value, sums, operands)

    @property
    def is_laid_out(self) -> bool:
        """Whether the group's members are neighbours in the strip and in the panel."""
        wanted = [(1, 0), (0, 1), (self.kernel.group, 1)]
        return [self.steps(load) for load in (self.sums, *self.operands)] == wanted

    def steps(self, load: ir.TensorLoad) -> tuple[int | None, ...] | None:
        """In elements, for the lane and for `k`."""
        *leading, last = load.indices
        form, is_flat = Affine.of(last), not {self.lane, self.k} & variables(leading)
        return (form.coefficient(self.lane), form.coefficient(self.k)) if is_flat else None

    def run(self, load: ir.TensorLoad, length: int, k: int = 0) -> ir.TensorLoad:
        """So many neighbours, from the one that the first lane reads in step `k`."""
        first = {self.lane: constant_like(self.lane, 0), self.k: constant_like(self.k, k)}
        *leading, last = substitute(load.indices, first)
        last = tirx.Ramp(last, constant_like(last, 1), length) if length > 1 else last
        return tirx.BufferLoad(load.source, [*leading, last])


def use_dot_products(body: tirx.Stmt, lanes: int, portable: bool) -> tirx.Stmt:
    """`portable` keeps to instructions that build for any CPU."""

    def replace(vector: tirx.For) -> tirx.Stmt:
        if not (dot := Dot.of(vector)) or dot.count > lanes:
            return vector
        sums = dot.run(dot.sums, dot.count)
        emit = _of_nibbles if dot.kernel.takes_nibbles else _of_groups
        if (total := emit(dot, _resized(sums, lanes), lanes, portable)) is None:
            return vector
        return tirx.BufferStore(sums.source, _resized(total, dot.count), sums.indices)

    if not portable:
        body = rewrite(body, tirx.For, _in_squares, outermost_first=True)
    body = rewrite(body, tirx.For, replace)
    externs = [c.args[0].value for c in find(body, ir.Call) if op_name(c) == "call_pure_extern"]
    if dots.BFLOAT16_DOT not in externs:
        return body
    source = ir.StringImm(dots.bfloat16_dot_in_llvm(lanes))
    return tirx.AttrStmt(0, "pragma_import_llvm", source, body)


def _of_groups(dot: Dot, sums: ir.Expr, lanes: int, portable: bool) -> ir.Expr | None:
    are_bits = all("int" in dtype_of(load) for load in dot.operands)
    if not dot.kernel.emit or not dot.is_laid_out or not are_bits:
        return None
    (strip, panel), group = dot.operands, dot.kernel.group
    right = _resized(dot.run(panel, dot.count * group), lanes * group)
    return dot.kernel.emit(sums, _in_every_lane(dot.run(strip, group), lanes), right, portable)


def _of_nibbles(dot: Dot, sums: ir.Expr, lanes: int, portable: bool) -> ir.Expr | None:
    """A block's products are summed as integers, and scaled once."""
    parts = NibbleProduct.among(dot.operands)
    if not dot.kernel.emit or not parts or dot.steps(parts.inputs) != (0, 1):
        return None
    by_lane = [load for load in (dot.sums, *dot.operands) if dot.lane in variables(load.indices)]
    if any(Affine.of(x.indices[-1]).coefficient(dot.lane) != 1 for x in by_lane):
        return None
    if dot.lane in variables([load.indices[:-1] for load in by_lane]):
        return None

    def vector(load: ir.TensorLoad, k: int = 0) -> ir.Expr:
        if dot.lane not in variables(load.indices):
            return tirx.Broadcast(load, lanes)
        return _resized(dot.run(load, dot.count, k), lanes)

    nibbles, inputs, mask = [], [], dots.filled(0x0F0F0F0F, "uint32", lanes)
    for k in range(0, dot.kernel.group, 4):
        word = vector(parts.words, k) >> dots.filled(k % 8, "uint32", lanes)
        nibbles.append(tirx.reinterpret(f"uint8x{4 * lanes}", word & mask))
        inputs.append(_in_every_lane(dot.run(parts.inputs, 4, k), lanes))
    zero = dots.filled(MIDDLE, "int32", lanes) if parts.zero is None else vector(parts.zero)
    excess = zero.astype(f"int32x{lanes}") * vector(parts.total)
    whole = dot.kernel.emit(nibbles, inputs, portable) - excess
    return sums + whole.astype(dtype_of(sums)) * reduce(tirx.Mul, map(vector, parts.scales))


def _in_squares(depth: tirx.For) -> tirx.Stmt:
    """For `smmla`. While the depth is run through, each vector of sums holds a 2×2 square."""
    loops, _ = perfect_nest(depth)
    dot = Dot.of(loops[-2]) if len(loops) > 3 else None
    if not dot or dot.kernel.rows != 2 or dot.count != 4 or not dot.is_laid_out:
        return depth
    (strip, panel), group = dot.operands, dot.kernel.group
    tile = [loop for loop in loops[:-2] if loop.loop_var in variables(dot.sums.indices)]
    rows = [loop for loop in tile if loop.loop_var in variables(strip.indices)]
    is_depth_outermost = tile and tile == loops[-2 - len(tile) : -2] and depth not in tile
    if not is_depth_outermost or len(rows) != 1 or (static(rows[0].extent) or 1) % 2:
        return depth
    row, sums = rows[0].loop_var, dot.run(dot.sums, 4)

    def both(value: ir.Expr) -> list[ir.Expr]:
        return [substitute(value, {row: row * 2 + i}) for i in (0, 1)]

    def nest(around: list[tirx.For], stmts: list[tirx.Stmt]) -> tirx.Stmt:
        def wrap(body: tirx.Stmt, loop: tirx.For) -> tirx.Stmt:
            return with_body(loop, body, loop.extent.value // 2 if loop in rows else None)

        return reduce(wrap, reversed(around), sequence(stmts))

    def swap() -> tirx.Stmt:
        """Between two rows of four and two squares, either way."""
        old = [ir.Var("row", sums.ty) for _ in range(2)]
        new = [tirx.Shuffle(old, [i, i + 1, i + 4, i + 5]) for i in (0, 2)]
        return nest(tile, [*map(tirx.Bind, old, both(sums)), *stores(new)])

    def stores(values: list[ir.Expr]) -> list[tirx.Stmt]:
        places = both(sums)
        return [
            tirx.BufferStore(p.source, x, p.indices) for p, x in zip(places, values, strict=True)
        ]

    left = tirx.Shuffle(both(dot.run(strip, group)), list(range(2 * group)))
    rights = [dot.run(panel, 2 * group, k=2 * group * i) for i in (0, 1)]
    squares = [dots.two_by_two(s, left, r) for s, r in zip(both(sums), rights, strict=True)]
    return sequence([swap(), nest(loops[:-2], stores(squares)), swap()])


def _in_every_lane(group: ir.Expr, lanes: int) -> ir.Expr:
    element, length = group.ty.dtype, dots.lanes_of(group)
    word = tirx.reinterpret(f"int{element.bits * length}", group)
    vector = f"{dtype_of(group).partition('x')[0]}x{lanes * length}"
    return tirx.reinterpret(vector, tirx.Broadcast(word, lanes))


def _resized(value: ir.Expr, length: int) -> ir.Expr:
    have = dots.lanes_of(value)
    copies = [value] * -(-length // have)
    return value if have == length else tirx.Shuffle(copies, list(range(length)))
