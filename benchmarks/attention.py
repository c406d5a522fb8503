"""Fused attention beside PyTorch's `scaled_dot_product_attention`, untuned and in float32."""

import argparse
import ctypes
import itertools
import re
from pathlib import Path
from statistics import median

import common
import torch
import tvm

import schedlib
from schedlib.base.environment import thread_count
from schedlib.base.ffi import RELEASE_MEMORY
from schedlib.cli.timing import speed_ratio, time_in_turns

HEADS = 8


class Attention(torch.nn.Module):
    def __init__(self, is_causal):
        super().__init__()
        self.is_causal = is_causal

    def forward(self, q, k, v):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=self.is_causal)


def megabytes_taken(call):
    """How far a call raises the process's resident memory. Linux only."""

    def now(field):
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    tvm.get_global_func(RELEASE_MEMORY)()  # Or else the call would reuse what has been freed.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = now("VmRSS")
    call()
    return (now("VmHWM") - before) * 1024 / 1e6


@torch.no_grad()
def measure(length, depth, is_causal, only_memory):
    peer, operands = Attention(is_causal), tuple(torch.randn(3, 1, HEADS, length, depth))
    model = schedlib.load(schedlib.compile(schedlib.from_torch(peer, operands)))
    if only_memory:
        taken = megabytes_taken(lambda: model(*operands)) - operands[0].nbytes / 1e6
        return {
            "tokens": length,
            "depth": depth,
            "causal": is_causal,
            "MB beyond its output": taken,
        }
    error = (torch.from_numpy(model(*operands)[0]) - peer(*operands)).abs().max()
    assert error < 1e-4, error
    runs = {"ours": lambda: model(*operands), "peer": lambda: peer(*operands)}
    times = time_in_turns(runs, 7 if length < 2000 else 3, 0.03)
    return {
        "tokens": length,
        "depth": depth,
        "causal": "yes" if is_causal else "no",
        "ms": 1e3 * median(times["ours"]),
        "speed": speed_ratio(times, "ours", "peer"),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[128, 512, 1500, 4096])
    parser.add_argument("--depths", type=int, nargs="+", default=[32, 64, 128])
    parser.add_argument("--memory", action="store_true", help="in place of speed")
    options = parser.parse_args()
    torch.set_num_threads(thread_count())
    cases = itertools.product(options.tokens, options.depths, (False, True))
    rows = [measure(*case, options.memory) for case in cases]
    name = "attention-memory" if options.memory else "attention"
    common.report(name, rows, ["speed"], torch=torch.__version__)
