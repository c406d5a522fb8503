"""The default knobs of a GPU's matrix product, around whichever knobs are already chosen."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

from schedlib.analysis.contraction import Contraction
from schedlib.analysis.ir import static
from schedlib.intrinsics.gpu_instructions import FMA, INSTRUCTIONS, Instruction
from schedlib.rules.gpu import limits
from schedlib.rules.gpu.costs import cycles
from schedlib.schedules.gpu.sources import Source
from schedlib.schedules.gpu.tiling import Tiling
from schedlib.schedules.knobs import Values
from schedlib.target.gpu import Gpu

SIDES, SPLITS = [16, 32, 64, 128, 256], [1, 2, 4, 8, 16, 32]
_SUM_BYTES = 128 * 1024  # of a block's accumulators: half of its registers
_WARPGROUP = 4  # warps
_RUN = 4  # neighbours in a thread's tile


@dataclass(frozen=True)
class Problem:
    gemm: Contraction
    sources: list[Source]
    gpu: Gpu
    may_split: bool

    def tiling(self, values: Values) -> Tiling:
        unit, block_k, splits = INSTRUCTIONS[values["instruction"]], values["block_k"], 1
        if unit.on_tensor_cores:
            workers = max(values["warps_m"] * 32 // unit.lanes, 1), values["warps_n"]
        else:
            workers = values["threads_m"], values["threads_n"]
        stages, splits = values["stages"], values.get("split_k", 1)
        if all(static(axis.extent) for axis in self.gemm.stage.reduced):
            stages = min(stages, max(-(-self.gemm.depth // (block_k * splits)), 2))
        return Tiling(
            gpu=self.gpu,
            instruction=unit,
            block=(values["block_m"], values["block_n"], block_k),
            workers=workers,
            virtual=(values.get("vthreads_m", 1), values.get("vthreads_n", 1)),
            splits=splits,
            stages=stages,
            turn=values.get("turn", False),
            swizzle=values.get("swizzle", False),
            pad=values["pad"],
            unroll=values.get("unroll", 1),
            group=values["block_order"],
        )

    def fault(self, values: Values) -> str | None:
        if (
            INSTRUCTIONS[values["instruction"]].reads_shared_memory
            and values["warps_m"] % _WARPGROUP
        ):
            return f"warps_m must be a multiple of {_WARPGROUP}, not {values['warps_m']}"
        return limits.broken_limit(self.gemm, self.sources, self.tiling(values))

    def defaults(self, units: Iterable[Instruction], chosen: Values) -> dict[str, Any]:
        """The cheapest that fit. If none does, those whose fault is the most telling."""
        fitting, unfit = [], []
        for unit, (m, n) in product(units, self._blocks(chosen)):
            for plan in self._plans(unit, m, n, chosen):
                if self.fault(plan):
                    unfit.append(plan)
                    continue
                splits = _options(chosen, "split_k", SPLITS) if self.may_split else [1]
                fitting += [plan | {"split_k": count} for count in splits]
                break
        if not fitting:
            return unfit[0] | {"split_k": 1}
        return min(fitting, key=lambda plan: cycles(self.gemm, self.sources, self.tiling(plan)))

    def _blocks(self, chosen: Values) -> list[tuple[int, int]]:
        """Largest first."""
        sum_bytes = max(sum(write.element_bytes for write in self.gemm.stage.writes), 4)
        blocks = [*product(*(_options(chosen, f"block_{side}", SIDES[::-1]) for side in "mn"))]
        return [(m, n) for m, n in blocks if m * n * sum_bytes <= _SUM_BYTES] or blocks[-1:]

    def _plans(self, unit: Instruction, m: int, n: int, chosen: Values) -> Iterator[dict[str, Any]]:
        """The other knobs for one block, best first. The later ones need less of the chip."""
        size = max(source.operand.element_bytes for source in self.sources)
        least = max(unit.depth(self.sources[0].operand.dtype), 4)
        depths = [max(row_bytes // size, least) for row_bytes in (128, 64, 32)]
        depths = [k for k in depths if k < 2 * self.gemm.depth] or depths[-1:]
        deepest = 4 if unit.reads_shared_memory else 3 if self.gpu.copies_asynchronously else 2
        rings = [*product(depths, range(deepest, 1, -1)), (depths[-1], 1)]
        plan = {
            "instruction": unit.name,
            "block_m": m,
            "block_n": n,
            "block_order": 8,
            "pad": False,
        }
        plan |= {"turn": chosen.get("turn", True)} if unit is FMA else {}
        plan |= {} if unit.on_tensor_cores else {"unroll": 1}
        for swizzle, workers, (block_k, stages) in product(
            (True, False), self._workers(unit, m, n, chosen), rings
        ):
            whole = plan | workers | {"swizzle": swizzle, "block_k": block_k, "stages": stages}
            yield whole | {
                name: chosen[name] for name in whole.keys() - {"instruction"} if name in chosen
            }

    def _workers(self, unit: Instruction, m: int, n: int, chosen: Values) -> list[dict[str, int]]:
        if unit.reads_shared_memory:
            wanted = (_WARPGROUP * max(m * n // (128 * 128), m // 128, 1), 1)
        elif unit.on_tensor_cores:
            wanted = (max(m // 64, min(m // 32, 2), 1), max(n // 64, min(n // 32, 2), 1))
        else:
            wanted = (max(m // 16, 8 if n > 16 else 16), 16 if 64 <= n <= 128 else max(n // 8, 8))
        kind = "warps" if unit.on_tensor_cores else "threads"
        found = []
        for scale in (1, 2, 4):  # More workers hold less each.
            workers = {}
            for side, length, count in zip(
                "mn", (m, n), (wanted[0] * scale, wanted[1]), strict=True
            ):
                workers |= self._share(unit, kind, side, length, count, chosen)
            found.append(workers)
        return found

    def _share(
        self, unit: Instruction, kind: str, side: str, length: int, wanted: int, chosen: Values
    ) -> dict[str, int]:
        """The workers along one side: as many as divide it, up to `wanted`."""
        name, virtual = f"{kind}_{side}", f"vthreads_{side}"
        least = 16 if unit.on_tensor_cores else chosen.get(virtual, 1)
        divisors = [count for count in range(1, wanted + 1) if length % (count * least) == 0]
        count = chosen.get(name, max(divisors, default=1))
        if unit.on_tensor_cores:
            return {name: count}
        # Neighbouring lanes must take neighbouring rows of a tile that has the depth last.
        turns = unit is FMA and chosen.get("turn", True)
        by_depth = any(s.side and (s.along_depth or unit is not FMA) for s in self.sources)
        run = 1 if side == "n" and by_depth and not turns else _RUN
        share = max(length // count, 1)
        return {name: count, virtual: share // run if share % run == 0 else 1}


def _options(chosen: Values, name: str, others: list[int]) -> list[int]:
    return [chosen[name]] if name in chosen else others
