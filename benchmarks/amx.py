"""Matrix units and `precision="high"`, untuned.

`dense`, `rounded` and `high` time whatever this CPU has. `counts` and `rest` are for one with no
AMX: the first runs under the emulator of tests/amx/, and the second leaves the tiles' work out.
"""

import ctypes
from statistics import median
from unittest import mock

import common
import low_precision
import models
import numpy as np
import openvino
from quantized import quantized_by_onnx_runtime
from tvm import relax, tirx

import schedlib
from schedlib.cli.models import relative_error
from schedlib.cli.timing import speed_ratio, time_in_turns
from schedlib.intrinsics.micro_kernels import amx
from schedlib.target.resolve import target_config

SHAPES = [(128, 768, 768), (192, 3072, 768), (1024,) * 3, (192, 768, 3072), (3136, 256, 64)]
ROUNDED = ("BERT", "ViT", "ResNet-50", "ResNet-50, QDQ")
HIGH = ("BERT", "ViT", "U-Net", "ResNet-50")
_COLD_BYTES = 2**28  # of weights, so that no cache holds them


def with_amx():
    config = target_config(schedlib.resolve_target())
    added = [*config.get("mattr", []), "+amx-tile", "+amx-int8", "+amx-bf16"]
    return schedlib.resolve_target(config | {"mattr": added})


def opened(name, folder):
    """(its file, its inputs, its module)"""
    network, _, quantized = name.partition(", ")
    feed = models.feed_for(common.onnx_session(path := models.MODELS[network](folder)))
    path = quantized_by_onnx_runtime(path, [*feed.values()]) if quantized else path
    return path, feed, schedlib.from_onnx(path, {key: x.shape for key, x in feed.items()})


def ours(mod, feed, target=None, precision="float32"):
    return models.runner(schedlib.compile(mod, target, precision=precision), feed)


def first_output(run):
    result = run()
    return (result if hasattr(result, "numpy") else result[0]).numpy()


def by_openvino(path, feed, **settings):
    (network := openvino.Core().read_model(path)).reshape({k: [*x.shape] for k, x in feed.items()})
    settings["INFERENCE_NUM_THREADS"] = common.thread_count()
    compiled = openvino.compile_model(network, "CPU", settings)
    return lambda: compiled(feed, share_outputs=True)


def layers(m, n, k, count):
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType((m, k), "float32"))
    weights = np.random.default_rng(0).standard_normal((count, k, n), "float32")
    with builder.function("main", [x]):
        with builder.dataflow():
            results = builder.emit_output([relax.op.matmul(x, relax.const(w)) for w in weights])
        builder.emit_func_output(results)
    return builder.get()


def dense(_folder, _names):
    """GFLOPS with constant weights that come from memory. Inputs and results are float32."""
    for m, n, k in SHAPES:
        count, feed = min(_COLD_BYTES // (4 * n * k), 48), {"x": np.ones((m, k), "float32")}
        mod = layers(m, n, k, count)
        runs = {p: ours(mod, feed, precision=p) for p in ("bfloat16", "high", "float32")}
        times = time_in_turns(runs, 5)
        rates = {p: 2e-9 * m * n * k * count / median(times[p]) for p in runs}
        yield {"shape": f"{m}×{n}×{k}"} | rates


def rounded(folder, names):
    for name in names or ROUNDED:
        path, feed, mod = opened(name, folder)
        precision = "float32" if "QDQ" in name else "bfloat16"
        runs = {"ours": ours(mod, feed, precision=precision), "peer": by_openvino(path, feed)}
        times = time_in_turns(runs, 11, 0.1)
        yield {"model": name, "against OpenVINO": speed_ratio(times, "ours", "peer")}


def high(folder, names):
    for name in names or HIGH:
        path, feed, mod = opened(name, folder)
        runs = {p: ours(mod, feed, precision=p) for p in ("high", "float32")}
        peers = {
            "ONNX Runtime": low_precision.theirs(path, feed),
            "OpenVINO": by_openvino(path, feed, INFERENCE_PRECISION_HINT="f32"),
        }
        times = time_in_turns(runs | peers, 15, 0.1)
        yield {
            "model": name,
            "against float32": speed_ratio(times, "high", "float32"),
            "against the faster peer": min(speed_ratio(times, "high", peer) for peer in peers),
            "error": relative_error(first_output(runs["high"]), peers["ONNX Runtime"]()),
        }


def counts(folder, names):
    """The unit's multiplies include those of padding. An error is of the largest output."""
    counters = [ctypes.c_long.in_dll(ctypes.CDLL(None), f"amx_{n}") for n in ("products", "loads")]
    cases = [(name, "float32" if "QDQ" in name else "bfloat16") for name in ROUNDED]
    for name, precision in cases + [(name, "high") for name in HIGH]:
        if names and name not in names:
            continue
        path, feed, mod = opened(name, folder)
        before = [counter.value for counter in counters]
        got = first_output(ours(mod, feed, with_amx(), precision))
        products, loads = (counter.value - n for counter, n in zip(counters, before, strict=True))
        each = 16 * 16 * {"float32": 64, "bfloat16": 32, "high": 32 / 3}[precision]
        on_unit, total = (
            models.multiply_adds(mod, with_amx(), precision, on) for on in ("tdp", "")
        )
        wanted = low_precision.theirs(path, feed)()
        yield {
            "model": name,
            "precision": precision,
            "share on AMX": on_unit / total,
            "with padding": products * each / total,
            "loads for a product": loads / products,
            "error": float(np.abs(got - wanted).max() / np.abs(wanted).max()),
        }


def rest(folder, names):
    """Packing, prefetches, epilogues, softmaxes and norms, as a share of our float32 time."""
    for name in names or ROUNDED[:3]:
        _, feed, mod = opened(name, folder)
        runs = {"float32": ours(mod, feed)}
        with (
            mock.patch.object(amx, "_do", lambda *_: tirx.Evaluate(0)),
            mock.patch.object(amx.Amx, "ahead_of_call", lambda _: tirx.Evaluate(0)),
        ):
            runs |= {p: ours(mod, feed, with_amx(), p) for p in ("bfloat16", "high")}
        times = time_in_turns(runs, 9, 0.1)
        shares = {p: speed_ratio(times, "float32", p) for p in ("bfloat16", "high")}
        yield {"model": name, "float32, ms": 1e3 * median(times["float32"])} | shares


if __name__ == "__main__":
    part, rows = common.run_chosen_part(__doc__, dense, rounded, high, counts, rest)
    common.report(f"amx-{part}", rows)
