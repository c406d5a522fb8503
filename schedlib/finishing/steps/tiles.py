"""Handing each register tile to the micro-kernel that its schedule chose.

`tensorize` would need padded arrays, and cannot pad a convolution. Here edges are already peeled.

A caller who named no CPU may build the module for any. It then holds both the instructions and
arithmetic that any CPU has, and a step ahead of TVM's own build chooses by the build's target.
"""

from collections.abc import Callable
from functools import partial

from tvm import ir, tirx

from schedlib.analysis.edits import rewrite, sequence
from schedlib.analysis.ir import find, is_empty, statements, variables
from schedlib.analysis.loops import map_children
from schedlib.base import ffi, marks
from schedlib.intrinsics.micro_kernels import MICRO_KERNELS
from schedlib.intrinsics.micro_kernels.kernel import MicroKernel
from schedlib.target.cpu import Cpu, cpu_of
from schedlib.target.resolve import is_cpu


def use_micro_kernels(body: tirx.Stmt, cpu: Cpu, portable: bool) -> tirx.Stmt:
    """With `portable`, the module may be built for another CPU."""
    for name in sorted(_kernels_in(body) & MICRO_KERNELS.keys()):
        body = _with_kernel(body, MICRO_KERNELS[name], cpu, portable)
    return body


def with_needs(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """So that a library can say which CPUs run it."""
    kernels = [MICRO_KERNELS[name] for name in _kernels_in(func.body) & MICRO_KERNELS.keys()]
    needs = sorted({feature for kernel in kernels for feature in kernel.needs})
    return func.with_attr(marks.NEEDS, needs) if needs else func


def _with_kernel(body: tirx.Stmt, kernel: MicroKernel, cpu: Cpu, portable: bool) -> tirx.Stmt:
    lanes = cpu.lanes()

    def written(task: tirx.Stmt, portably: bool) -> tirx.Stmt:
        task = _each_tile(task, kernel, partial(kernel.write, lanes=lanes, portable=portably))
        return task if portably else kernel.around_task(task, cpu)

    def each_task(stmt: tirx.Stmt) -> tirx.Stmt:
        if kernel.name not in _kernels_in(stmt):
            return stmt
        has_tasks = any(loop.kind == tirx.ForKind.PARALLEL for loop in find(stmt, tirx.For))
        if has_tasks or len(_kernels_in(stmt)) > 1:
            return map_children(stmt, each_task)
        # A record from before this machine's features were read may name one that it hides.
        if not portable or not kernel.runs_on(cpu):
            return written(stmt, portably=not kernel.runs_on(cpu))
        return either(written(stmt, False), written(stmt, True))

    def either(own: tirx.Stmt, otherwise: tirx.Stmt) -> tirx.Stmt:
        """Without our step, TVM drops the first branch."""
        both = tirx.IfThenElse(tirx.const(False, "bool"), own, otherwise)
        return tirx.AttrStmt(ir.StringImm(kernel.name), marks.IF_BUILT_FOR, cpu.vector_bytes, both)

    ahead = kernel.ahead_of_call()
    if is_empty(ahead) or not kernel.runs_on(cpu):
        return each_task(body)
    return sequence([either(ahead, tirx.Evaluate(0)) if portable else ahead, each_task(body)])


def _each_tile(
    stmt: tirx.Stmt, kernel: MicroKernel, write: Callable[[tirx.Stmt, tirx.Stmt], tirx.Stmt]
) -> tirx.Stmt:
    """`write` takes the loops over a tile's depth, and those just before that zero it, if any."""
    done: list[tirx.Stmt] = []
    for part in statements(stmt):
        stores = find(part, tirx.BufferStore)
        only_adds = all(s.buffer in variables(s.value) & {stores[0].buffer} for s in stores)
        if kernel.name not in _kernels_in(part):
            done.append(part)
        elif not (only_adds and isinstance(part, tirx.For)) or _is_over_tiles(part, stores[0]):
            done.append(map_children(part, lambda child: _each_tile(child, kernel, write)))
        else:
            is_zeroed = done and _only_zeroes(done[-1], stores[0].buffer)
            done.append(write(part, done.pop() if is_zeroed else sequence([])))
    return sequence(done)


def _is_over_tiles(loop: tirx.For, store: tirx.BufferStore) -> bool:
    """Whether each of its steps has other sums, and a depth of its own."""
    moving = variables(store.indices)
    inner = [x for x in find(loop.body, tirx.For) if marks.DOT not in x.annotations]
    return loop.loop_var in moving and any(x.loop_var not in moving for x in inner)


def _only_zeroes(stmt: tirx.Stmt, sums: ir.Var) -> bool:
    stores = find(stmt, tirx.BufferStore)
    zeroes = [s.buffer.same_as(sums) and getattr(s.value, "value", None) == 0 for s in stores]
    return isinstance(stmt, tirx.For) and bool(zeroes) and all(zeroes)


def _kernels_in(stmt: tirx.Stmt) -> set[str]:
    notes = [loop.annotations for loop in find(stmt, tirx.For)]
    return {str(note[marks.DOT]) for note in notes if marks.DOT in note}


def _for_its_target(func: tirx.PrimFunc) -> tirx.PrimFunc:
    def choose(note: tirx.AttrStmt) -> tirx.Stmt:
        if note.attr_key != marks.IF_BUILT_FOR or not isinstance(note.body, tirx.IfThenElse):
            return note
        kernel, target = MICRO_KERNELS.get(note.node.value), func.attrs["target"]
        cpu = cpu_of(target) if is_cpu(target) else None
        fits = kernel and cpu and kernel.runs_on(cpu) and cpu.vector_bytes == int(note.value)
        return note.body.then_case if fits else note.body.else_case

    return func.with_body(rewrite(func.body, tirx.AttrStmt, choose))


ffi.run_before_lowering(_for_its_target)
