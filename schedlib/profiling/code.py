"""One built function: its loops, its assembly, and what is plainly wrong with them."""

from collections.abc import Callable, Iterator
from functools import cached_property

from tvm import ir, s_tir, tirx

from schedlib.analysis.edits import rewrite, sequence
from schedlib.analysis.ir import find, op_name, variables
from schedlib.base import marks
from schedlib.base.options import Options
from schedlib.base.text import some_of
from schedlib.building.whole import build_module
from schedlib.profiling.assembly import Loop, loops_in, routines_of
from schedlib.profiling.runs import Call
from schedlib.profiling.steps import Step, sizes_in, steps_of
from schedlib.target.cpu import cpu_of
from schedlib.target.resolve import is_cpu
from schedlib.tuning.samples import Sizes, evaluate

_FEW_INSTRUCTIONS = 1000  # A call costs as much.
_WAKINGS = 8  # Threads are missed where the work would pay for waking them so many times.
_SPILLS_FOR_A_PRODUCT = 0.1
_CALLS_FOR_A_VECTOR = 4
_NOT_FOR_AN_ELEMENT = ("mem", "TVM", "__tvm")


class Code:
    """`call` is its longest, whose sizes say which of its loops matter."""

    def __init__(self, func: tirx.PrimFunc, call: Call, options: Options):
        self._options = options
        self._sizes = sizes_in(func, call.arguments)
        self.func = _in_one_range(without_overlap(func), self._sizes).without_attr(marks.OUTCOME)

    @cached_property
    def loops(self) -> str:
        return str(self.func.script())

    @cached_property
    def assembly(self) -> str:
        """It is built again, alone, since a model's library would take long to print."""
        alone = ir.IRModule({"main": self.func.with_attr("global_symbol", "main")})
        module = build_module(alone, self._options.target, self._options.vector_math).mod
        if not is_cpu(self._options.target):
            return "\n".join(kernel.inspect_source() for kernel in module.imports)
        return "\n\n".join(map("\n".join, routines_of(module.inspect_source("asm"))))

    @cached_property
    def findings(self) -> list[str]:
        if not is_cpu(self._options.target) or self._instructions(bool) < _FEW_INSTRUCTIONS:
            return []
        return [*self._scalar_loop(), *self._spills(), *self._one_thread(), *self._library_calls()]

    def _scalar_loop(self) -> Iterator[str]:
        """LLVM may vectorize what the schedule did not, and leaves a scalar twin for the tail."""
        if self._instructions(lambda step: not step.is_vector) < self._instructions(bool) / 2:
            return
        in_vectors = {name for loop in self._inner_loops for name in loop.vector_arithmetic}
        has_no_twin = any(
            loop.scalar_arithmetic.keys() - in_vectors and not loop.vector_arithmetic
            for loop in self._inner_loops
        )
        only_copies = not any(step.operations for step in self._steps)
        copies_vectors = any(loop.moves_vectors or loop.calls for loop in self._inner_loops)
        has_no_vectors = not in_vectors and not (only_copies and copies_vectors)
        if has_no_twin or (self._inner_loops and has_no_vectors):
            yield (
                "Its inner loop is scalar: it takes one element at a time. "
                "Make a contiguous axis the innermost loop, and vectorize it."
            )

    def _spills(self) -> Iterator[str]:
        """Around a call every register is saved, so there the call is the finding."""
        spilling = [
            (loop.spills, arithmetic)
            for loop in self._inner_loops
            if not loop.calls and (arithmetic := loop.vector_arithmetic.total())
            if loop.spills > max(_SPILLS_FOR_A_PRODUCT * arithmetic, 1)
        ]
        if spilling:
            spills, arithmetic = max(spilling)
            yield (
                f"Its inner loop spills: it stores {spills} vectors to the stack for {arithmetic} "
                f"vector operations. The CPU has {cpu_of(self._options.target).registers} "
                "registers, so take a smaller tile."
            )

    def _one_thread(self) -> Iterator[str]:
        cpu = cpu_of(self._options.target)
        alone = self._instructions(lambda step: not step.is_threaded)
        least = max(self._instructions(bool) / 2, _WAKINGS * cpu.chip.wake_cycles)
        if cpu.cores > 1 and alone > least:
            yield (
                f"Most of it runs on one thread, and the target has {cpu.cores} cores. "
                "Make an outer loop parallel."
            )

    def _library_calls(self) -> Iterator[str]:
        called = {
            name
            for loop in self._machine_loops
            for name, count in loop.calls.items()
            if loop.is_innermost or count >= _CALLS_FOR_A_VECTOR
            if not name.startswith(_NOT_FOR_AN_ELEMENT)
        }
        if called:
            yield (
                f"It makes a library call for each element, to {some_of(sorted(called))}. "
                "Spell that in arithmetic, or in functions that vector_math covers."
            )

    def _instructions(self, counts: Callable[[Step], bool]) -> float:
        """Roughly, of the steps that `counts` accepts."""
        return sum(s.times / s.lanes * (1 + len(s.operations)) for s in self._steps if counts(s))

    @cached_property
    def _steps(self) -> list[Step]:
        return steps_of(self.func, self._sizes)

    @cached_property
    def _machine_loops(self) -> list[Loop]:
        routines = self.assembly.split("\n\n")
        return [loop for routine in routines for loop in loops_in(routine.splitlines())]

    @property
    def _inner_loops(self) -> list[Loop]:
        return [loop for loop in self._machine_loops if loop.is_innermost]


def without_overlap(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Less the plain loops that it keeps for arguments that share memory. A profile's never do."""

    def settle(loop: tirx.For) -> tirx.Stmt:
        if not any(op_name(call) == "tvm_struct_get" for call in find(loop.extent, ir.Call)):
            return loop
        return loop.body if isinstance(loop.extent.condition, tirx.Not) else sequence([])

    return func.with_body(rewrite(func.body, tirx.For, settle))


def _in_one_range(func: tirx.PrimFunc, sizes: Sizes) -> tirx.PrimFunc:
    """Of its schedules for ranges of an open size, only the one that runs."""

    def settle(branch: tirx.IfThenElse) -> tirx.Stmt:
        is_schedule = isinstance(branch.then_case, s_tir.SBlockRealize)
        is_decided = variables(branch.condition) <= sizes.keys() and branch.else_case is not None
        if not (is_schedule and is_decided):
            return branch
        return branch.then_case if evaluate(branch.condition, sizes) else branch.else_case

    return func.with_body(rewrite(func.body, tirx.IfThenElse, settle))
