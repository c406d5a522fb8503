"""The default knobs of a GPU's matrix product, around whichever knobs are already chosen."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

from schedlib.analysis.contraction import Contraction
from schedlib.analysis.ir import ceil_div
from schedlib.intrinsics.gpu_instructions import FMA, INSTRUCTIONS, Instruction
from schedlib.kernels.gpu_gemm import limits
from schedlib.kernels.gpu_gemm.costs import cycles
from schedlib.kernels.gpu_gemm.sources import Source
from schedlib.kernels.gpu_gemm.tiling import Tiling
from schedlib.schedules.knobs import Values
from schedlib.target.gpu import WARP, Gpu

Plan = dict[str, Any]  # a value for each knob
SIDES, SPLITS = [16, 32, 64, 128, 256], [1, 2, 4, 8, 16, 32]
_SUM_BYTES = 128 * 1024  # of a block's accumulators: half of its registers
_RUN = 4  # neighbours in a thread's tile


@dataclass(frozen=True)
class Problem:
    """One product on one chip."""

    gemm: Contraction
    sources: list[Source]
    gpu: Gpu
    may_split: bool

    def tiling(self, values: Values) -> Tiling:
        unit = INSTRUCTIONS[values["instruction"]]
        block_k, stages, splits = values["block_k"], values["stages"], values.get("split_k", 1)
        if unit.on_tensor_cores:
            workers = max(values["warps_m"] * WARP // unit.lanes, 1), values["warps_n"]
        else:
            workers = values["threads_m"], values["threads_n"]
        if all(axis.is_static for axis in self.gemm.stage.reduced):
            stages = min(stages, ceil_div(self.gemm.depth, block_k * splits))
        return Tiling(
            gemm=self.gemm,
            sources=self.sources,
            gpu=self.gpu,
            instruction=unit,
            block=(values["block_m"], values["block_n"], block_k),
            workers=workers,
            virtual=(values.get("vthreads_m", 1), values.get("vthreads_n", 1)),
            splits=splits,
            stages=stages,
            turn=values.get("turn", False),
            swizzle=values["swizzle"],
            pad=values["pad"],
            unroll=values.get("unroll", 1),
            group=values["block_order"],
        )

    def fault(self, values: Values) -> str | None:
        warps = INSTRUCTIONS[values["instruction"]].lanes // WARP
        if warps and values["warps_m"] % warps:
            return f"warps_m must be a multiple of {warps}, not {values['warps_m']}"
        return limits.broken_limit(self.tiling(values))

    def defaults(self, units: Iterable[Instruction], chosen: Values) -> Plan:
        """Of each block's best plans that fit, the cheapest. If none fits, one to say why."""
        fitting: list[Plan] = []
        fallback: Plan = {}
        splits = _options(chosen, "split_k", SPLITS) if self.may_split else [1]
        for unit, block in product(units, self._blocks(chosen)):
            for plan in self._plans(unit, block, chosen):
                if not self.fault(plan):
                    fitting += [plan | {"split_k": count} for count in splits]
                    break
                fallback = fallback or plan | {"split_k": 1}
        if not fitting:
            return fallback
        return min(fitting, key=lambda plan: cycles(self.tiling(plan)))

    def _blocks(self, chosen: Values) -> list[tuple[int, int]]:
        """Largest first."""
        sum_bytes = max(sum(write.element_bytes for write in self.gemm.stage.writes), 4)
        rows, columns = (_options(chosen, f"block_{side}", SIDES[::-1]) for side in "mn")
        blocks = [*product(rows, columns)]
        return [(m, n) for m, n in blocks if m * n * sum_bytes <= _SUM_BYTES] or blocks[-1:]

    def _plans(self, unit: Instruction, block: tuple[int, int], chosen: Values) -> Iterator[Plan]:
        """The other knobs for one block, best first. The later ones need less of the chip."""
        size = max(source.operand.element_bytes for source in self.sources)
        least = max(unit.depth(self.sources[0].operand.dtype), 4)
        depths = [max(row_bytes // size, least) for row_bytes in (128, 64, 32)]
        depths = [k for k in depths if k < 2 * self.gemm.depth] or depths[-1:]
        deepest = 4 if unit.reads_shared_memory else 3 if self.gpu.copies_asynchronously else 2
        rings = [*product(depths, range(deepest, 1, -1)), (depths[-1], 1)]

        plan: Plan = {"block_m": block[0], "block_n": block[1], "block_order": 8, "pad": False}
        plan |= {"turn": chosen.get("turn", True)} if unit is FMA else {}
        plan |= {} if unit.on_tensor_cores else {"unroll": 1}
        down, across = _workers(unit, *block)
        # With more workers, each holds less.
        for swizzle, scale, (block_k, stages) in product((True, False), (1, 2, 4), rings):
            whole = plan | {"swizzle": swizzle, "block_k": block_k, "stages": stages}
            whole |= self._share(unit, "m", down * scale, plan, chosen)
            whole |= self._share(unit, "n", across, plan, chosen)
            whole = {name: chosen.get(name, x) for name, x in whole.items()}
            yield whole | {"instruction": unit.name}

    def _share(self, unit: Instruction, side: str, wanted: int, plan: Plan, chosen: Values) -> Plan:
        """The workers along one side: as many as divide it, up to `wanted`."""
        name = f"warps_{side}" if unit.on_tensor_cores else f"threads_{side}"
        length, virtual = plan[f"block_{side}"], f"vthreads_{side}"
        least = unit.tile[1] if unit.on_tensor_cores else chosen.get(virtual, 1)
        divisors = [count for count in range(1, wanted + 1) if length % (count * least) == 0]
        count = chosen.get(name, max(divisors, default=1))
        if unit.on_tensor_cores:
            return {name: count}
        # Neighbouring lanes must take neighbouring rows of a tile that has the depth last.
        by_depth = any(s.side and (s.along_depth or unit is not FMA) for s in self.sources)
        run = 1 if side == "n" and by_depth and not plan.get("turn") else _RUN
        share = max(length // count, 1)
        return {name: count, virtual: share // run if share % run == 0 else 1}


def _workers(unit: Instruction, m: int, n: int) -> tuple[int, int]:
    """Warps or threads, down and across."""
    if unit.reads_shared_memory:  # Each warpgroup holds up to 128 sums a thread.
        return 4 * max(m * n // (128 * 128), m // 128, 1), 1
    if unit.on_tensor_cores:  # Each warp takes up to 64×64.
        return max(m // 64, min(m // 32, 2), 1), max(n // 64, min(n // 32, 2), 1)
    # Each thread takes up to 16×8.
    return max(m // 16, 8 if n > 16 else 16), 16 if 64 <= n <= 128 else max(n // 8, 8)


def _options(chosen: Values, name: str, others: list[int]) -> list[int]:
    return [chosen[name]] if name in chosen else others
