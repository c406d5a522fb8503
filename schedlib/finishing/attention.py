"""Putting the fused loop nest in the place of a function that its schedule found to be attention."""

import msgspec
from tvm import s_tir, tirx

from schedlib.analysis.attention import Attention
from schedlib.analysis.edits import in_root_block
from schedlib.analysis.ir import find
from schedlib.analysis.stages import read_stages
from schedlib.base import marks
from schedlib.schedules.cpu.attention import AttentionTiling, attention_loops


def with_running_softmax(func: tirx.PrimFunc) -> tirx.PrimFunc:
    notes = [block.annotations.get(marks.ATTENTION) for block in find(func.body, s_tir.SBlock)]
    if not (note := next(filter(None, notes), None)):
        return func
    view = Attention.of(read_stages(func), set(func.params))
    loops = attention_loops(view, msgspec.json.decode(str(note), type=AttentionTiling))
    return func.with_body(in_root_block(loops))
