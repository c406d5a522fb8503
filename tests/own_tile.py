"""A micro-kernel with set-up and registers of its own, written as a newcomer would add one."""

from dataclasses import dataclass
from itertools import product

from tvm import tirx

from schedlib.analysis.edits import sequence, stored
from schedlib.intrinsics.micro_kernels.kernel import MicroKernel

ROWS, COLUMNS = 2, 16
_HELD = tirx.decl_buffer([ROWS, COLUMNS], "float32", "held", scope="local")
_GAIN = tirx.decl_buffer([1], "float32", "gain", scope="local")


@dataclass(frozen=True, eq=False)
class Amplifier(MicroKernel):
    """Its tiles multiply each term by what the set-up left, so a result shows that both ran."""

    gain: float = 1

    def around_task(self, task, cpu):
        set_up = stored(_GAIN[0], tirx.const(self.gain, "float32"))
        return sequence([tirx.AllocBuffer(_HELD), tirx.AllocBuffer(_GAIN), set_up, task])

    def begin(self, tile, is_zero):
        zero = tirx.Broadcast(tirx.const(0, "float32"), tile.lanes)
        return _each(tile, lambda held, sums, *_: stored(held, zero if is_zero else sums))

    def step(self, tile):
        def add(held, _, row, column):
            left = tirx.Broadcast(tile.at(tile.strip, row=row) * _GAIN[0], tile.lanes)
            return stored(held, held + left * tile.at(tile.panel, tile.lanes, column=column))

        return _each(tile, add)

    def end(self, tile):
        return _each(tile, lambda held, sums, *_: stored(sums, held))


def _each(tile, change):
    places = product(range(ROWS), range(0, COLUMNS, tile.lanes))
    return sequence(
        [
            change(
                _HELD[r, tirx.Ramp(c, 1, tile.lanes)], tile.at(tile.sums, tile.lanes, r, c), r, c
            )
            for r, c in places
        ]
    )


def amplifier(gain):
    floats = (("float32", "float32", "float32"),)
    return Amplifier("amplifier", floats, bool, shapes=((ROWS, COLUMNS),), cost=0.01, gain=gain)
