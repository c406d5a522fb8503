"""A convolution whose every tap reads the same pixels, only further on."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tvm import ir

from schedlib.analysis.affine import Affine
from schedlib.analysis.ir import variables
from schedlib.analysis.stages import Axis
from schedlib.kernels.whole_tiles.places import Extents, Place, extents_of, flattened


@dataclass(frozen=True)
class Window:
    rows: Sequence[Axis]
    taps: dict[Axis, tuple[Axis, int]]  # the row axis that each moves along, and its dilation

    @classmethod
    def of(cls, image: ir.Expr, rows: Sequence[Axis], depth: Sequence[Axis]) -> "Window | None":
        """Each summed axis but the last must appear as `row + dilation · tap`, and only so."""
        if not isinstance(image, ir.TensorLoad) or len(depth) < 2:
            return None
        if not all(axis.is_static for axis in [*rows[1:], *depth]):
            return None
        taps = {}
        for tap in depth[:-1]:
            indices = [index for index in image.indices if tap.var in variables(index)]
            form = Affine.of(indices[0]) if len(indices) == 1 else None
            if not form or form.others or len(form.coefficients) != 2:
                return None
            row = next((a for a in rows if form.coefficient(a.var) == 1), None)
            uses = [index for index in image.indices if row and row.var in variables(index)]
            if row is None or len(uses) > 1 or form.coefficients[tap.var] < 0:
                return None
            taps[tap] = row, form.coefficients[tap.var]
        return cls(rows, taps)

    @cached_property
    def reaches(self) -> dict[Axis, int]:
        """How far the last tap is from the first."""
        return {row: (tap.size - 1) * dilation for tap, (row, dilation) in self.taps.items()}

    @cached_property
    def padded(self) -> Extents:
        return {row: n + self.reaches.get(row, 0) for row, n in extents_of(self.rows).items()}

    @cached_property
    def halo(self) -> int:
        """The pixels past an output's own that it reads."""
        return int(self.offset({tap: tap.size - 1 for tap in self.taps}))

    def offset(self, at: Place) -> Any:
        """In pixels of the padded image, from the first tap."""
        moves = {row: at[tap] * dilation for tap, (row, dilation) in self.taps.items()}
        extents = {**self.padded, self.rows[0]: 0}  # The first may be open, and does not count.
        return flattened(extents, dict.fromkeys(self.rows, 0) | moves)
