"""Whole models: making, building, checking and timing one. Called in a worker."""

import importlib.util
import os
import uuid
from functools import partial
from statistics import median

import common
import networks
import numpy as np
import onnx
import tvm
from onnx.reference import ReferenceEvaluator
from tvm import relax

import schedlib
from schedlib.cli.models import relative_error
from schedlib.cli.timing import speed_ratio, time_in_turns
from schedlib.profiling.runs import time_calls

MAKERS = {
    "ResNet-50": networks.resnet50,
    "encoder": networks.encoder,
    "tiny CNN": networks.tiny_cnn,
    "tiny encoder": partial(networks.encoder, layers=1, tokens=8, heads=2),
}
_TOLERANCE, _PEERS_TOLERANCE = 1e-4, 1e-3
_HAS_ONNX_RUNTIME = importlib.util.find_spec("onnxruntime") is not None


def make(name, folder):
    """Its file, and beside it an input and the output that is wanted for it."""
    path = str(MAKERS[name](folder))
    (given,) = onnx.load(path).graph.input
    shape = [n.dim_value for n in given.type.tensor_type.shape.dim]
    feed = {given.name: np.random.default_rng(0).standard_normal(shape, "float32")}
    session = common.onnx_session(path) if _HAS_ONNX_RUNTIME else ReferenceEvaluator(path)
    np.savez(f"{path}.npz", wanted=session.run(None, feed)[0], **feed)
    return {"path": path}


def build(path, target, version="schedlib"):
    """dlight gets the model as it is imported, and also as `prepare` leaves it."""
    mod, target = schedlib.from_onnx(path), schedlib.resolve_target(target)
    if version == "schedlib":
        executable = schedlib.compile(mod, target)
    else:
        mod = schedlib.prepare(mod, target) if "prepared" in version else mod
        with target:
            mod = relax.transform.DecomposeOpsForInference()(mod)
            mod = relax.transform.FoldConstant()(mod)
            executable = tvm.compile(mod, target, relax_pipeline=relax.get_default_pipeline(target))
    executable.export_library(library := f"{path}.{uuid.uuid4().hex}.so")
    return {"library": library}


def alone(path, library, sizes):
    """Checked as a user calls it, and timed with its input already on the GPU."""
    feed, wanted = _data(path)
    verdict = _verdict(schedlib.load(library).run(feed)[0], wanted, _TOLERANCE)
    machine, tensors, call = _on_the_gpu(library, feed)
    row = verdict | {"ms": 1e3 * median(_in_turns({"ours": call}, sizes)["ours"])}
    profile = {}
    for timed in time_calls(machine, lambda name: "vm.builtin" not in name, tensors, tvm.cuda()):
        calls, seconds = profile.get(timed.name, (0, 0))
        profile[timed.name] = calls + 1, seconds + timed.seconds
    return row | {"calls and seconds": dict(sorted(profile.items(), key=lambda x: -x[1][1]))}


def beside(path, library, sizes, peer, theirs):
    feed, wanted = _data(path)
    calls = {"ours": _on_the_gpu(library, feed)[2], peer: _on_the_gpu(theirs, feed)[2]}
    if (verdict := _verdict(calls[peer]().numpy(), wanted, _PEERS_TOLERANCE))["status"] != "ok":
        return verdict
    return {f"against {peer}": speed_ratio(_in_turns(calls, sizes), "ours", peer)}


def on_threads(path, library, sizes, count):
    """For a new process, whose threads have yet to start. They spin as a user's do."""
    os.environ.pop("TVM_THREAD_POOL_SPIN_COUNT", None)
    os.environ["TVM_NUM_THREADS"] = str(count)
    (feed, wanted), model = _data(path), schedlib.load(library, threads=count)
    row, calls = _verdict(model.run(feed)[0], wanted, _TOLERANCE), {"ours": lambda: model.run(feed)}
    if _HAS_ONNX_RUNTIME:
        calls["ONNX Runtime"] = partial(common.onnx_session(path, count).run, None, feed)
    times = _in_turns(calls, sizes)
    row["ms"] = 1e3 * median(times["ours"])
    if not _HAS_ONNX_RUNTIME:
        return row | {"note": "ONNX Runtime is missing"}
    return row | {"against ONNX Runtime": speed_ratio(times, "ours", "ONNX Runtime")}


def _data(path):
    with np.load(f"{path}.npz") as archive:
        return {name: archive[name] for name in archive if name != "wanted"}, archive["wanted"]


def _verdict(got, wanted, tolerance):
    error = relative_error(got, wanted)
    return {"status": "ok" if error < tolerance else "wrong", "error": error}


def _on_the_gpu(library, feed):
    """(its machine, its arguments, a call that waits for the result)"""
    device = tvm.cuda()
    machine = relax.VirtualMachine(tvm.runtime.load_module(library), device)
    main, tensors = machine["main"], [tvm.runtime.tensor(x, device) for x in feed.values()]
    return machine, tensors, lambda: (main(*tensors), device.sync())[0]


def _in_turns(calls, sizes):
    return time_in_turns(calls, sizes.rounds, seconds=10 * sizes.milliseconds / 1e3)
