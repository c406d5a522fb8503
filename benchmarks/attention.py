"""Fused attention beside PyTorch's `scaled_dot_product_attention`, untuned and in float32."""

import argparse
import itertools
import re
from pathlib import Path
from statistics import median

import common
import torch

import schedlib
from schedlib.base.environment import thread_count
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

    Path("/proc/self/clear_refs").write_text("5")
    before = now("VmRSS")
    call()
    return (now("VmHWM") - before) / 1e3


@torch.no_grad()
def measure(length, depth, is_causal):
    peer, operands = Attention(is_causal), tuple(torch.randn(3, 1, HEADS, length, depth))
    model = schedlib.load(schedlib.compile(schedlib.from_torch(peer, operands)))
    megabytes = megabytes_taken(lambda: model(*operands))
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
        "MB with the output": megabytes,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[128, 512, 1500, 4096])
    parser.add_argument("--depths", type=int, nargs="+", default=[32, 64, 128])
    options = parser.parse_args()
    torch.set_num_threads(thread_count())
    cases = itertools.product(options.tokens, options.depths, (False, True))
    common.report(
        "attention", [measure(*case) for case in cases], ["speed"], torch=torch.__version__
    )
