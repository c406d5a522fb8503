"""A stage seen as one batch of matrix products, however many axes and loads it has.

    total[batch, rows, columns] = start + Σ left(batch, rows, depth) · right(batch, columns, depth)

Each factor is any expression, so a convolution's windows and a 4-bit weight's scale are in them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tvm import ir, tirx

from schedlib.analysis.contraction import innermost_axis
from schedlib.analysis.edits import constant_like, rewrite, substitute
from schedlib.analysis.effects import has_hidden_accesses, may_trap
from schedlib.analysis.elements import Elements
from schedlib.analysis.ir import ceil_div, dtype_of, find, variables
from schedlib.analysis.packed_words import NibbleProduct, field
from schedlib.analysis.reducers import adds_to_own
from schedlib.analysis.reductions import is_contraction
from schedlib.analysis.stages import Axis, Stage, guessed_volume
from schedlib.base.errors import DoesNotFit
from schedlib.kernels.whole_tiles.window import Window

_PACKED_AS_THEY_ARE = ("int8", "uint8", "bfloat16")
_FEWEST = 4  # rows or columns
_WIDEST_TILE = 32
_SHORT_RUN = 8


@dataclass(frozen=True)
class Product:
    stage: Stage
    batch: list[Axis]
    rows: list[Axis]
    columns: list[Axis]  # No tile lies across two steps of any but the last.
    left: ir.Expr
    right: ir.Expr
    nibbles: NibbleProduct | None  # Then each block of the depth is scaled before it is added.
    window: Window | None

    @classmethod
    def of(cls, stage: Stage, prologues: Sequence[Stage] = ()) -> "Product":
        """`prologues` are computed where they are packed."""
        store = stage.block.body
        _require(is_contraction(stage) and adds_to_own(store) and bool(stage.reduced))
        _require(bool(stage.spatial) and all(axis.is_static for axis in stage.reduced[1:]))
        _require(not may_trap(store.value) and not has_hidden_accesses(store.value))
        term, nibbles = without_units(stage, store.value.b), None
        if NibbleProduct.is_summed_by(stage) and len(stage.reduced) <= 2:
            nibbles = NibbleProduct.among(find(term, ir.TensorLoad))
        if nibbles:
            factors = [nibbles.inputs, field(nibbles.words, stage.reduced[-1].var, 4)]
        else:
            _require(isinstance(term, tirx.Mul))
            factors = [_unwidened(term.a), _unwidened(term.b)]
        column = innermost_axis(stage.writes[0])
        left, right = sorted(factors, key=lambda factor: column.var in variables(factor))
        in_left, in_right = variables(left), variables(right)
        _require(column.var in in_right - in_left and store.buffer not in in_left | in_right)
        rows = [axis for axis in stage.spatial if axis.var not in in_right]
        columns = [axis for axis in stage.spatial if axis.var in in_right - in_left]
        is_tiled = column.is_static and column.size % _WIDEST_TILE == 0
        columns = [axis for axis in columns if is_tiled and axis is not column] + [column]
        batch = [axis for axis in stage.spatial if axis not in rows + columns]
        window = Window.of(left, rows, stage.reduced)
        view = cls(stage, batch, rows, columns, left, right, nibbles, window)
        return view._with_prologues(prologues) if prologues else view

    @property
    def depth(self) -> list[Axis]:
        """Only the first may be open, and blocks are cut from it."""
        return self.stage.reduced

    @cached_property
    def inner(self) -> int:
        """The depth of one step of the first summed axis."""
        return guessed_volume(self.depth[1:])

    def steps(self, count: Any, size: int) -> Any:
        """Those of a micro-kernel, for so many of the first summed axis."""
        return ceil_div(count * self.inner, size)

    def is_whole_steps(self, size: int) -> bool:
        return self.depth[0].is_static and guessed_volume(self.depth) % size == 0

    @cached_property
    def types(self) -> tuple[str, str, str]:
        """As a micro-kernel lists them. A bfloat16 against a float32 is just a float32."""
        if self.nibbles:
            return "int8", "uint4", "int32"
        left, right, total = dtype_of(self.left), dtype_of(self.right), self.stage.writes[0].dtype
        is_mixed = total == "float32" and left != right
        return (total, total, total) if is_mixed else (left, right, total)

    @cached_property
    def weights(self) -> ir.Var | None:
        """The one buffer that `right` is, if it is no more than that."""
        load = self.right.value if isinstance(self.right, tirx.Cast) else self.right
        is_copy = isinstance(load, ir.TensorLoad) and not find(load.indices, ir.TensorLoad)
        is_static = all(axis.is_static for axis in self.panel_batch + self.columns + self.depth)
        return load.source if is_copy and is_static else None

    @property
    def has_short_runs(self) -> bool:
        """Such as an image's three channels. They are packed one by one, and LLVM joins those."""
        return self.depth[-1].guessed_size < _SHORT_RUN

    @property
    def is_skinny(self) -> bool:
        """Then memory sets the pace, and vectors need no set-up."""
        return min(guessed_volume(self.rows), guessed_volume(self.columns)) < _FEWEST

    @cached_property
    def buffers(self) -> set[ir.Var]:
        """Those that only the factors read."""
        return variables([self.left, self.right]) - variables(self.stage.block.init)

    @cached_property
    def has_columns_side_by_side(self) -> bool:
        last = variables([load.indices[-1:] for load in find(self.right, ir.TensorLoad)])
        return self.columns[-1].var in last

    @property
    def panel_batch(self) -> list[Axis]:
        return [axis for axis in self.batch if axis.var in variables(self.right)]

    def _with_prologues(self, prologues: Sequence[Stage]) -> "Product":
        inlined = Elements(prologues).value
        left, right = (rewrite(x, ir.TensorLoad, inlined) for x in (self.left, self.right))
        return replace(self, left=left, right=right)


def without_units(stage: Stage, node: Any) -> Any:
    """With 0 for each of a stage's axes that has one step."""
    moving = {axis.var for axis in stage.spatial + stage.reduced}
    units = [v.var for v in stage.block.iter_vars if v.var not in moving]
    return substitute(node, {var: constant_like(var, 0) for var in units})


def _unwidened(factor: ir.Expr) -> ir.Expr:
    is_widened = isinstance(factor, tirx.Cast) and dtype_of(factor.value) in _PACKED_AS_THEY_ARE
    is_same_kind = is_widened and ("int" in dtype_of(factor)) == ("int" in dtype_of(factor.value))
    return factor.value if is_same_kind else factor


def _require(condition: bool) -> None:
    if not condition:
        raise DoesNotFit("it is no sum of products of two sides")
