"""Attention as one function, where exporters write products, a softmax and transposes.

The calls are only merged. `FusedAttention` is the rule that then keeps the scores out of memory.
"""

from typing import Any

from tvm import ir, relax, tirx
from tvm_ffi import StructuralKey

from schedlib.analysis.ir import find
from schedlib.analysis.stages import Stage, read_stages
from schedlib.base.errors import DoesNotFit
from schedlib.canonical import respell
from schedlib.graph.form import Context, Form, Level, Rewrite
from schedlib.graph.regions import Step, Steps, merged
from schedlib.graph.rewriter import Graph, rewrite_graph
from schedlib.kernels.attention.match import REDUCTIONS, Attention

_MOST_STEPS = 12  # on the way from the scores to the output, or back from either to an operand
Merged = tuple[tirx.PrimFunc, list[ir.Expr]]
Known = dict[StructuralKey, bool]  # whether the rule takes a function


def _rewrite(mod: ir.IRModule, _: Context) -> Rewrite | None:
    found: dict[ir.Var, Merged] = {}
    for func in mod.functions.values():
        if isinstance(func, relax.Function):
            found |= _find(mod, Steps(mod, func))

    def call_merged(graph: Graph, call: Any) -> ir.Expr | None:
        if graph.binding not in found:
            return None
        func, operands = found[graph.binding]
        return relax.call_tir(graph.builder.add_func(func, "fused_attention"), operands, call.ty)

    return Rewrite(rewrite_graph(mod, call_merged)) if found else None


FUSED_ATTENTION = Form(
    "attention",
    "fused attention",
    Level.CALLS,
    _rewrite,
    knobs=("block_queries", "block_keys", "key_shares"),
)


def _find(mod: ir.IRModule, steps: Steps) -> dict[ir.Var, Merged]:
    """From the end, so that a transpose of the output is met before what it transposes."""
    found, taken, known = {}, set(), Known()
    for last in reversed(steps.by_var.values()):
        is_end = last.stages and (_reductions(last) or all(map(_only_moves, last.stages)))
        if last in taken or not is_end or not isinstance(last.var.ty, relax.TensorType):
            continue
        if not (spine := _spine(steps, last, REDUCTIONS, _MOST_STEPS, has_softmax=False)):
            continue
        sides = {s for step in spine for x in step.operands for s in _side(steps, x, _MOST_STEPS)}
        for region in ({*spine, *sides}, set(spine)):
            if len(region) > 1 and (fused := _if_attention(mod, region, known)):
                found[last.var] = fused
                taken |= set(spine)
                break
    return found


def _spine(steps: Steps, step: Step, reductions: int, room: int, has_softmax: bool) -> list[Step]:
    """The steps back to the scores' product, which is the last of so many reductions."""
    left, is_softmax = reductions - _reductions(step), _reductions(step) > 1
    if left < 0 or room == 0 or (reductions == REDUCTIONS - 1 and _reductions(step) == 1):
        return []
    if left == 0:
        return [step] if has_softmax or is_softmax else []
    if left == REDUCTIONS and not all(map(_only_moves, step.stages)):
        return []
    for operand in step.operands:
        earlier = steps.producer(operand)
        if earlier is None or steps.is_shared(earlier):
            continue
        if rest := _spine(steps, earlier, left, room - 1, has_softmax or is_softmax):
            return [step, *rest]
    return []


def _side(steps: Steps, operand: ir.Expr, room: int) -> list[Step]:
    """The steps that make an operand and cost less to repeat than to store."""
    step = steps.producer(operand)
    if step is None or room == 0 or not all(map(_is_light, step.stages)):
        return []
    if steps.is_shared(step) and not _repays_repeating(step):
        return []
    earlier = [each for x in step.operands for each in _side(steps, x, room - 1)]
    return [step, *earlier] if earlier or step.stages else []


def _if_attention(mod: ir.IRModule, region: set[Step], known: Known) -> Merged | None:
    func, operands = merged(mod, sorted(region, key=lambda step: step.position))
    if (key := StructuralKey(func)) not in known:
        try:
            spelled = respell(func)
            known[key] = bool(Attention.of(read_stages(spelled), set(spelled.params)))
        except DoesNotFit:
            known[key] = False
    return (func, operands) if known[key] else None


def _reductions(step: Step) -> int:
    return sum(stage.is_reduction for stage in step.stages)


def _only_moves(stage: Stage) -> bool:
    value = getattr(stage.block.body, "value", None)
    return not stage.is_reduction and isinstance(value, ir.TensorLoad)


def _is_light(stage: Stage) -> bool:
    gathers = any(find(read.indices, ir.TensorLoad) for read in stage.reads)
    return not (stage.is_reduction or stage.is_costly or stage.conditioned_axes or gathers)


def _repays_repeating(step: Step) -> bool:
    """It copies, as a split does, or spreads vectors over a matrix, as a causal mask does."""
    if all(map(_only_moves, step.stages)):
        return True
    made = {buffer for stage in step.stages for buffer in stage.outputs}
    reads = [read for stage in step.stages for read in stage.reads if read.buffer not in made]
    return all(len(read.axes) < len(step.stages[-1].spatial) for read in reads)
