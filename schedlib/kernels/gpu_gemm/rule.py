"""The rule for a GPU's matrix product, and its knobs."""

from functools import cached_property
from typing import Any

from schedlib.analysis.contraction import Contraction
from schedlib.analysis.reductions import product_types, sums_from_zero
from schedlib.analysis.stages import Stage
from schedlib.base.errors import DoesNotFit, OverLimit
from schedlib.intrinsics.gpu_instructions import FMA, INSTRUCTIONS
from schedlib.kernels.gpu_gemm.defaults import SIDES, SPLITS, Problem
from schedlib.kernels.gpu_gemm.loops import schedule_gemm
from schedlib.kernels.gpu_gemm.normal_form import written_back
from schedlib.kernels.gpu_gemm.sources import sources_of
from schedlib.schedules.knobs import chosen
from schedlib.schedules.program import Program
from schedlib.schedules.rule import Names, Rule, knob
from schedlib.target.gpu import gpu_of


def _size(name: str, neighbours: list[int]) -> Any:
    return knob(int)(lambda rule: (rule.defaults[name], neighbours))


def _switch(name: str, interest: float) -> Any:
    return knob(bool, interest)(lambda rule: rule.defaults[name])


class TiledProduct(Rule[Contraction]):
    families = ("dense", "conv")
    block_m, block_n = _size("block_m", SIDES), _size("block_n", SIDES)
    block_k, split_k = _size("block_k", [8, 16, 32, 64, 128]), _size("split_k", SPLITS)
    warps_m, warps_n = _size("warps_m", [1, 2, 4, 8, 16]), _size("warps_n", [1, 2, 4])
    threads_m, threads_n = (_size(f"threads_{side}", [4, 8, 16, 32]) for side in "mn")
    vthreads_m, vthreads_n = (_size(f"vthreads_{side}", [1, 2, 4, 8]) for side in "mn")
    stages, unroll = _size("stages", [1, 2, 3, 4, 6]), _size("unroll", [1, 2, 4, 8])
    block_order = _size("block_order", [1, 4, 8, 16])
    turn, swizzle, pad = _switch("turn", 0.5), _switch("swizzle", 0.05), _switch("pad", 0.2)

    @classmethod
    def match(cls, program: Program, stage: Stage) -> Contraction:
        return Contraction.as_gemm(stage)

    def apply(self) -> None:
        problem, knobs, unit = self.problem, self.knobs, self.instruction
        for name in sorted(self.defaults):  # Asked now, since the limits read them all.
            if name != "split_k" or problem.may_split:
                getattr(self, name)
        knobs.limit(lambda values: values["instruction"] == unit and not problem.fault(values))
        if fault := problem.fault(knobs.answers):
            raise OverLimit(f"These knobs cannot run on {problem.gpu.name}: {fault}.")
        schedule_gemm(self.program, problem.tiling(knobs.answers))

    @knob(INSTRUCTIONS, interest=0.05)
    def instruction(self) -> Names:
        return self.defaults["instruction"], list(INSTRUCTIONS)

    @cached_property
    def problem(self) -> Problem:
        program, stage, gpu = self.program, self.view.stage, gpu_of(self.knobs.target)
        # Partial sums pass through memory in the sum's own type, and float8 is too coarse for that.
        is_one_sum = sums_from_zero(stage) and "float8" not in stage.writes[0].dtype
        may_split = stage.is_static and is_one_sum and not written_back(program, stage)[1]
        return Problem(self.view, sources_of(program, self.view), gpu, may_split)

    @cached_property
    def defaults(self) -> dict[str, Any]:
        """Tensor cores wherever the types allow. float32 never becomes TF32."""
        gpu, given, types = self.problem.gpu, chosen(self.knobs), product_types(self.view.stage)
        usable = [u for u in INSTRUCTIONS.values() if u.runs_on(gpu) and types in (u.types or ())]
        if name := given.get("instruction"):
            if not (units := [unit for unit in (FMA, *usable) if unit.name == name]):
                raise DoesNotFit(f"{name} does not cover its types on {gpu.name}")
        else:
            units = [unit for unit in usable if unit.on_tensor_cores] or usable or [FMA]
        return self.problem.defaults(units, given)
