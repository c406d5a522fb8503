"""A register tile as a micro-kernel is given it, whichever schedule made its loops."""

from dataclasses import dataclass, replace

from tvm import ir, tirx

from schedlib.analysis.affine import Affine
from schedlib.analysis.edits import constant_like, rewrite, sequence, substitute, without_empty
from schedlib.analysis.ir import bytes_of, dtype_of, find, perfect_nest, static, variables
from schedlib.base import marks


@dataclass(frozen=True)
class Tile:
    """sums[row, column] += Σ strip[row, k] · panel[k, column]

    The loops over the depth stand around one step, which takes one group of it:
    [rows] [vectors] lanes, members of the group. Edges are already peeled, so each is a rectangle.
    """

    lane: tirx.For
    member: tirx.For
    sums: ir.TensorLoad
    operands: list[ir.TensorLoad]  # the strip's first
    depth: tirx.Stmt
    row: tirx.For | None = None
    vector: tirx.For | None = None

    @classmethod
    def of_vector(cls, lane: tirx.For, group: int) -> "Tile | None":
        """One step of one vector. A short group at the depth's end stays plain arithmetic."""
        member = lane.body
        if lane.kind != tirx.ForKind.VECTORIZED or not isinstance(member, tirx.For):
            return None
        is_whole = marks.DOT in member.annotations and static(member.extent) == group
        if not is_whole or not isinstance(member.body, tirx.BufferStore):
            return None
        sums, *operands = find(member.body.value, ir.TensorLoad)
        operands.sort(key=lambda load: lane.loop_var in variables(load.indices))
        return cls(lane, member, sums, operands, lane)

    def within(self, depth: tirx.Stmt) -> "Tile | None":
        """All that this vector stands for in the loops of a depth, without the other tiles."""
        own = self.member.body

        def keep(stmt: tirx.BufferStore) -> tirx.Stmt:
            return stmt if stmt.same_as(own) else sequence([])

        alone = without_empty(rewrite(depth, tirx.BufferStore, keep))
        moving = [x for x in find(alone, tirx.For) if x.loop_var in variables(self.sums.indices)]
        if not moving or (nest := perfect_nest(moving[-1])[0])[:-1] != moving[::-1]:
            return None
        in_panel = variables(self.panel.indices)
        rows = [loop for loop in nest[:-2] if loop.loop_var not in in_panel]
        vectors = [loop for loop in nest[:-2] if loop.loop_var in in_panel]
        if len(rows) > 1 or len(vectors) > 1 or not all(static(x.extent) for x in nest):
            return None
        row, vector = (loops[0] if loops else None for loops in (rows, vectors))
        return replace(self, depth=alone, row=row, vector=vector)

    @property
    def strip(self) -> ir.TensorLoad:
        return self.operands[0]

    @property
    def panel(self) -> ir.TensorLoad:
        return self.operands[-1]

    @property
    def lanes(self) -> int:
        return int(self.lane.extent)

    @property
    def rows(self) -> int:
        return int(self.row.extent) if self.row else 1

    @property
    def columns(self) -> int:
        return self.lanes * (int(self.vector.extent) if self.vector else 1)

    @property
    def is_laid_out(self) -> bool:
        """Whether a group's members are neighbours in the strip and in the panel, and are bits."""
        group = int(self.member.extent)
        wanted = [(1, 0), (0, group > 1), (group, group > 1)]
        are_bits = "bfloat16" not in map(dtype_of, self.operands)
        return are_bits and [*map(self.strides, (self.sums, *self.operands))] == wanted

    def strides(self, load: ir.TensorLoad) -> tuple[int | None, ...] | None:
        """In elements, from lane to lane and from member to member."""
        (*leading, last), own = load.indices, (self.lane.loop_var, self.member.loop_var)
        return None if {*own} & variables(leading) else tuple(map(Affine.of(last).coefficient, own))

    def at(
        self, load: ir.TensorLoad, length: int = 1, row: int = 0, column: int = 0, k: int = 0
    ) -> ir.TensorLoad:
        """So many neighbours of `sums` or an operand, from its element for one place in a step."""
        loops = self.row, self.vector, self.lane, self.member
        place = zip(loops, (row, *divmod(column, self.lanes), k), strict=True)
        values = {x.loop_var: constant_like(x.loop_var, i) for x, i in place if x is not None}
        *leading, last = substitute(load.indices, values)
        last = tirx.Ramp(last, constant_like(last, 1), length) if length > 1 else last
        return tirx.BufferLoad(load.source, [*leading, last])

    @property
    def run(self) -> tirx.For | None:
        """The innermost loop over the depth."""
        own = {x.loop_var for x in (self.row, self.vector, self.lane, self.member) if x is not None}
        return next((x for x in find(self.depth, tirx.For) if x.loop_var not in own), None)

    @property
    def run_length(self) -> int | None:
        return static(self.run.extent) if self.run else 1

    def at_start_of_run(self, load: ir.TensorLoad) -> ir.TensorLoad:
        var = self.run and self.run.loop_var
        return substitute(load, {var: constant_like(var, 0)}) if var is not None else load

    def pitch(self, load: ir.TensorLoad, loop: tirx.For | None) -> int | None:
        """The bytes from one step of a loop to the next, if that is a constant."""
        total = 0
        for index, extent in zip(load.indices, load.source.ty.shape, strict=True):
            step = Affine.of(index).coefficient(loop.loop_var) if loop else 0
            if step is None or (total and static(extent) is None):
                return None
            total = total and total * int(extent)
            total += step
        return total * bytes_of(dtype_of(load))

    def with_step(self, step: tirx.Stmt, takes_run: bool = False) -> tirx.Stmt:
        """The loops over the depth, around another step."""
        loops = self.row, self.vector, self.lane, self.run if takes_run else None
        own = {x.loop_var for x in loops if x is not None}
        return rewrite(self.depth, tirx.For, lambda x: step if x.loop_var in own else x)
