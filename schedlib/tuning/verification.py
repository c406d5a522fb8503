"""The inputs that every candidate is run on, and the answers that the original function gives."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import tvm
from tvm import ir, s_tir, tirx

from schedlib.analysis.ir import dtype_of, find, static
from schedlib.errors import DoesNotFit
from schedlib.rules.recipe import new_schedule
from schedlib.schedules.cpu.steps import fuse, reorder, split
from schedlib.schedules.program import Program
from schedlib.target import resolve_target

# Inputs are disturbed by this many units in the last place, to see how far the outputs move.
_DISTURBANCE = 4
# A candidate may be this many times as far from the original as the disturbed run was.
_ALLOWANCE = 8
# Past this, a difference is a step in the function (a tie, a rounding) and not its noise.
_MAX_RELATIVE_NOISE = 0.02
_SLOW_REFERENCE = 10**7  # iterations


@dataclass(frozen=True)
class Answer:
    values: np.ndarray
    absolute: float
    relative: float


@dataclass(frozen=True)
class Exam:
    arguments: list[np.ndarray]  # outputs hold poison
    answers: dict[int, Answer]  # by parameter

    def mistake(self, output: Callable[[int], np.ndarray]) -> str | None:
        """What is wrong with a candidate's outputs, if anything."""
        for position, answer in self.answers.items():
            got, wanted = output(position), answer.values
            if answer.absolute or answer.relative:
                got, wanted = _widened(got), _widened(wanted)
                right = np.isclose(got, wanted, answer.relative, answer.absolute, equal_nan=True)
            else:
                right = got == wanted
            if not right.all():
                at = tuple(map(int, np.unravel_index(np.argmin(right), right.shape)))
                return (
                    f"{right.size - right.sum()} of {right.size} values of parameter {position} "
                    f"are wrong, such as {got[at]} for {wanted[at]} at {list(at)}"
                )
        return None


def set_exam(serialized: str) -> Exam:
    """Run the original function on this machine. Called in a worker."""
    func = ir.load_json(serialized)
    reference = tvm.compile(_reference(func), resolve_target("llvm"))["main"]
    written = _written_parameters(func)
    random = np.random.default_rng(0)

    def run(arguments: list[np.ndarray]) -> list[np.ndarray]:
        tensors = [tvm.runtime.tensor(argument) for argument in arguments]
        reference(*tensors)
        return [tensors[position].numpy() for position in written]

    # Signed values show more faults, but a function such as `sqrt` needs positive ones.
    for positive in (False, True):
        arguments = _arguments(func, written, positive, random)
        outputs = run(arguments)
        if all(np.isfinite(_widened(output)).all() for output in outputs):
            break

    noise = [0.0] * len(outputs)
    if any(map(_is_float, arguments)):
        for _ in range(8 if min(output.size for output in outputs) < 256 else 1):
            disturbed = run([_disturb(argument, random) for argument in arguments])
            pairs = zip(noise, outputs, disturbed, strict=True)
            noise = [max(so_far, _largest(_widened(a) - _widened(b))) for so_far, a, b in pairs]

    precision = max((_epsilon(a) for a in arguments if _is_float(a)), default=0)
    relative = min(precision * (16 + 2 * math.sqrt(_longest_sum(func))), _MAX_RELATIVE_NOISE)
    answers = {}
    for position, output, moved in zip(written, outputs, noise, strict=True):
        if _is_float(output):
            scale = _largest(_widened(output))
            absolute = min(_ALLOWANCE * moved, _MAX_RELATIVE_NOISE * scale) + 4 * precision * scale
            answers[position] = Answer(output, absolute, relative)
        else:  # Exact, unless it is a float rounded, and the original itself wavers by a step.
            answers[position] = Answer(output, 1 if moved == 1 else 0, 0)
    return Exam(arguments, answers)


def _reference(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """The original, with large reductions on all cores. Each sum keeps its order."""
    try:
        program = Program(new_schedule(func), inline=False)
    except DoesNotFit:
        return func
    sch = program.sch
    for stage in program.stages:
        if stage.reduced and stage.spatial and stage.iterations > _SLOW_REFERENCE:
            loops = program.loops(stage)
            *outer, last = [loops[axis] for axis in stage.spatial]
            groups, members = split(sch, last, 16)
            reorder(sch, groups, *outer, *(loops[axis] for axis in stage.reduced), members)
            sch.parallel(fuse(sch, [groups, *outer]))
            sch.decompose_reduction(program.blocks[stage], loops[stage.reduced[0]])
    return sch.mod["main"]


def _written_parameters(func: tirx.PrimFunc) -> list[int]:
    written = {store.buffer for store in find(func.body, tirx.BufferStore)}
    written |= {r.source for block in find(func.body, s_tir.SBlock) for r in block.writes}
    return [position for position, param in enumerate(func.params) if param in written]


def _longest_sum(func: tirx.PrimFunc) -> int:
    def length(block: s_tir.SBlock) -> int:
        summed = [v for v in block.iter_vars if v.iter_type == tirx.IterVar.CommReduce]
        return math.prod(static(v.dom.extent) or 1 for v in summed)

    return max(map(length, find(func.body, s_tir.SBlock)), default=1)


def _arguments(
    func: tirx.PrimFunc, written: list[int], positive: bool, random: np.random.Generator
) -> list[np.ndarray]:
    index_limit = _index_limit(func)
    divisions = find(func.body, (tirx.Div, tirx.Mod, tirx.FloorDiv, tirx.FloorMod))
    divides = any(find(d.b, ir.TensorLoad) and "int" in dtype_of(d) for d in divisions)
    arguments = []
    for position, param in enumerate(func.params):
        dtype, shape = np.dtype(dtype_of(param)), [int(extent) for extent in param.ty.shape]
        if dtype.kind == "b":
            values = random.integers(0, 2, shape)
        elif dtype.kind in "iu":
            limits = np.iinfo(dtype)
            low, high = max(limits.min, -128), min(limits.max, 255)
            if index_limit is not None and dtype.itemsize >= 4 and position not in written:
                low, high = 0, index_limit - 1
            values = random.integers(min(1, high) if divides else low, high + 1, shape)
        else:
            values = random.random(shape, np.float64 if dtype.itemsize == 8 else np.float32)
            if positive:
                values = values + 0.25
            else:  # The poison is finite, since a function may also read its output.
                values = values + 1000 if position in written else 2 * values - 1
        arguments.append(np.asarray(values).astype(dtype))
    return arguments


def _index_limit(func: tirx.PrimFunc) -> int | None:
    """The smallest extent that is indexed by data, as in a gather or an embedding."""
    extents = []
    for node in find(func.body, (ir.TensorLoad, tirx.BufferStore)):
        buffer = node.source if isinstance(node, ir.TensorLoad) else node.buffer
        pairs = zip(node.indices, buffer.ty.shape, strict=True)
        extents += [int(extent) for index, extent in pairs if find(index, ir.TensorLoad)]
    return min(extents, default=None)


def _is_float(values: np.ndarray) -> bool:
    return values.dtype.kind not in "biu"


def _epsilon(values: np.ndarray) -> float:
    return float(ml_dtypes.finfo(values.dtype).eps)


def _widened(values: np.ndarray) -> np.ndarray:
    return values if values.dtype in (np.float32, np.float64) else values.astype(np.float64)


def _largest(values: np.ndarray) -> float:
    return float(np.max(np.abs(values), where=np.isfinite(values), initial=0))


def _disturb(values: np.ndarray, random: np.random.Generator) -> np.ndarray:
    if not _is_float(values):
        return values
    steps = random.integers(-_DISTURBANCE, _DISTURBANCE + 1, values.shape, np.int8)
    wide = _widened(values)
    return np.asarray(wide + wide * steps * _epsilon(values)).astype(values.dtype)
