"""Annotations that a schedule leaves for the finishing step, and attributes left on functions.

Annotations are stored in traces, so their names are part of the work dir format.
"""

# On a loop: its body is one tile. Compile full tiles and edge tiles separately.
TILE = "schedlib.tile"
# On a reduction loop: keep this many partial results, one in each vector lane.
LANES = "schedlib.lanes"
# On a tile's outermost reduction loop: it adds to sums that wait in memory. Use registers.
RESUMES = "schedlib.resumes"
# On a tile's innermost reduction loop: the name of the micro-kernel that takes it as one group.
DOT = "schedlib.dot"
# On an innermost loop with conditions on its index: cut it where they change, into such vectors.
PIECES = "schedlib.pieces"
# On a parallel loop and those just inside it: they are shared among threads as one loop.
COLLAPSE = "schedlib.collapse"
# On a parallel loop: a call in which it would store fewer elements than this runs it on one thread.
FEWEST_STORES = "schedlib.fewest_stores"
# On a loop: its body is one task, which reads one block of packed panels.
TASK = "schedlib.task"
# On the inner loop of a task: prefetch the next block's panels, if they were packed ahead.
PREFETCH = "schedlib.prefetch"
# On a block: it only repacks an operand, so it can run at compile time if that is a constant.
PACK = "schedlib.pack"
# On a product's block: its float32 operands may each be rounded to so many parts of bfloat16.
PARTS = "schedlib.parts"
# On a product's block: the sizes of its loops on a matrix unit, as JSON.
WHOLE_TILES = "schedlib.whole_tiles"
# On a block: its integer sums may use saturating instructions.
SATURATE = "schedlib.saturate"
# On a block: it holds a nest that scans, scatters or loops by its data, as that was spelled.
IRREGULAR = "schedlib.irregular"
# On an empty block after that one: it only shows TVM that a buffer has been written.
STAND_IN = "schedlib.stand_in"
# On blocks, with a group's number: its rule writes this one's loops; this elementwise one is
# computed where the group loads it; this one runs inside the group's loops.
LEADS, FEEDS, JOINS = "schedlib.leads", "schedlib.feeds", "schedlib.joins"
# On the loop over a GPU tile's depth: its body fetches and multiplies. Keep so many tiles at once.
STAGES = "schedlib.stages"
# On that loop too: its products run in the background, as `wgmma`'s do.
BACKGROUND = "schedlib.background"
# On the loop inside it: load each step's fragments while the step before multiplies.
LOAD_AHEAD = "schedlib.load_ahead"
# On a loop that fetches a tile: how. "async" and "copy" promise that the lanes of each vector load
# aligned neighbours, or else are all zero. "compute" promises nothing.
FETCH = "schedlib.fetch"
# On its innermost loop: a vector, but of more lanes than TVM could guard or gather.
WIDE_VECTOR = "schedlib.wide_vector"
# On the loop around a vector: what its steps load become neighbours in shared memory.
PATCH = "schedlib.patch"
# On a loop: it stores into shared memory for other threads, so it needs a barrier on either side.
EXCHANGE = "schedlib.exchange"
# On a loop that stores a shared tile: XOR its rows' 16-byte chunks across the banks.
SWIZZLE = "schedlib.swizzle"
# On such a loop: leave so many elements between the tile's rows.
PADDING = "schedlib.padding"
# On the root block, from `space()`: a hash of the function before its schedule.
ORIGINAL = "schedlib.original"
# On the root block: the schedule and knobs that made this trace, as JSON.
RECIPE = "schedlib.recipe"

# On a function: the positions of the parameters that are constants at every call.
CONSTANTS = "schedlib.constants"
# On a function: the positions of the parameters that it takes already packed.
PACKED = "schedlib.packed"
# On a function: the CPU's features that its micro-kernels need, beyond what any code may.
NEEDS = "schedlib.needs"
# On a function: the recurrent cell that it walks with, as JSON, and whether it goes backwards.
CELL, REVERSED = "schedlib.cell", "schedlib.reversed"
# On a function: its row of `explain`, as JSON.
OUTCOME = "schedlib.outcome"

# Around a choice between a micro-kernel and portable code, which the build's target decides.
IF_BUILT_FOR = "schedlib.if_built_for"

# A call on two elements' addresses: the bytes from one to the other, once tiles are laid out.
DISTANCE = "schedlib.distance"

# A buffer's scope, before a position: the buffer is what that parameter held at the call.
EARLIER = "global.earlier"

# Relax's `op_pattern` for a function that must not be fused with any other.
OPAQUE_PATTERN = 8


def earlier_position(scope: str) -> int | None:
    return int(scope.removeprefix(EARLIER)) if scope.startswith(EARLIER) else None
