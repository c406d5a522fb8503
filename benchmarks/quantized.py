"""int8 products beside float32 OpenBLAS and ONNX Runtime, and quantized networks beside float32."""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

import common
import networks
import numpy as np
import tvm
from models import runner
from onnx import helper

import schedlib
from schedlib.cli.timing import speed_ratio, time_in_turns
from schedlib.frontends.onnx import load_onnx

sys.path.append(str(Path(__file__).parents[1] / "examples"))
PHOTOGRAPHS = [
    "astronaut",
    "chelsea",
    "coffee",
    "rocket",
    "hubble_deep_field",
    "immunohistochemistry",
    "retina",
]


def integer_matmul_in_onnx(a, b):
    net = networks.Builder()
    kinds = [helper.np_dtype_to_tensor_dtype(np.dtype(t)) for t in (a.dtype, b.dtype, "int32")]
    names = ["a", "b", net.node("MatMulInteger", "a", "b")]
    *inputs, output = (
        helper.make_tensor_value_info(n, k, None) for n, k in zip(names, kinds, strict=True)
    )
    session = common.onnx_session(net.model(inputs, [output]).SerializeToString())
    feed = {"a": np.ascontiguousarray(a), "b": np.ascontiguousarray(b)}
    return lambda: session.run(None, feed)


def dense(shape, target):
    m, n, k, layout = shape

    def operands(tensors):
        a, b = map(np.from_dlpack, tensors[:2])
        return a if layout[0] == "N" else a.T, b if layout[1] == "N" else b.T

    x, y = operands(common.random_tensors(common.matmul(*shape)))
    out = x @ y
    rivals = {"float32": lambda: np.matmul(x, y, out=out)}
    for dtype in ("int8", "uint8"):
        func = common.matmul(*shape, (dtype, "int8", "int32"))
        kernel = tvm.compile(schedlib.apply_schedule(func, target=target), target)["main"]
        a, b = operands(tensors := common.random_tensors(func))
        kernel(*tensors)
        np.testing.assert_array_equal(tensors[2].numpy(), np.float64(a) @ np.float64(b))
        rivals[dtype] = lambda kernel=kernel, tensors=tensors: kernel(*tensors)
        rivals[f"ONNX Runtime {dtype}"] = integer_matmul_in_onnx(a, b)
    times = time_in_turns(rivals, 3, 0.03)
    row = {"shape": f"{m}×{n}×{k} {layout}", "int8 GOPS": 2e-9 * m * n * k / median(times["int8"])}
    return row | {name: speed_ratio(times, name, "float32") for name in list(rivals)[1:]}


def without_a_target(shape, work_dir):
    """Each call's speed with no target, over its speed with this machine's. Both build for it."""
    func, target = common.matmul(*shape, ("int8", "int8", "int32")), schedlib.resolve_target()
    tuned = schedlib.tune(func, work_dir=work_dir, max_trials=4, progress=False)
    loaded = schedlib.load_tuning(func, work_dir, target=target)
    pairs = {
        "apply_schedule": [schedlib.apply_schedule(func, target=t) for t in (None, target)],
        "tune": [tuned, loaded],
        "load_tuning": [schedlib.load_tuning(func, work_dir), loaded],
    }
    tensors, row = common.random_tensors(func), {"shape": "{}×{}×{} {}".format(*shape)}
    for call, mods in pairs.items():
        runs = [partial(tvm.compile(mod, target)["main"], *tensors) for mod in mods]
        row[call] = speed_ratio(common.in_short_turns(dict(enumerate(runs)), 0.5), 0, 1)
    return row


def crops(photographs, count, random):
    """Random crops of half a photograph or more, as ResNet-50 takes them."""
    from skimage.transform import resize

    for index in range(count):
        photograph = photographs[index % len(photographs)]
        side = int(min(photograph.shape[:2]) * random.uniform(0.5, 1))
        top, left = (random.integers(extent - side + 1) for extent in photograph.shape[:2])
        crop = resize(
            photograph[top : top + side, left : left + side], (224, 224), anti_aliasing=False
        )
        yield (
            np.float32((crop - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225])
            .transpose(2, 0, 1)[None]
            .copy()
        )


def quantized_by_onnx_runtime(path, batches):
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        feeds = iter({"image": batch} for batch in batches)

        def get_next(self):
            return next(self.feeds, None)

    folded, result = path.with_name("folded.onnx"), path.with_stem(f"{path.stem} static")
    quantization.quant_pre_process(path, folded, skip_symbolic_shape=True)
    quantization.quantize_static(
        folded, result, Reader(), per_channel=True, activation_type=quantization.QuantType.QUInt8
    )
    return result


def resnet(folder):
    import skimage.data
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file
    from sklearn.datasets import load_sample_images

    path = networks.resnet50(
        folder, load_file(hf_hub_download("microsoft/resnet-50", "model.safetensors"))
    )
    photographs = [
        getattr(skimage.data, name)() for name in PHOTOGRAPHS
    ] + load_sample_images().images
    random = np.random.default_rng(0)
    calibration, unseen = (
        list(crops(photographs[1::2], 24, random)),
        list(crops(photographs[::2], 200, random)),
    )
    mod = load_onnx(path, []).mod
    built = {
        "float32": schedlib.compile(mod),
        "int8": schedlib.compile(schedlib.quantize(mod, calibration)),
    }
    vms = {
        name: tvm.relax.VirtualMachine(executable, tvm.cpu()) for name, executable in built.items()
    }
    top = {
        n: np.array([vm["main"](tvm.runtime.tensor(x)).numpy().argmax() for x in unseen])
        for n, vm in vms.items()
    }
    peer = common.onnx_session(quantized_by_onnx_runtime(path, calibration))
    top["peer"] = np.array([peer.run(None, {"image": x})[0].argmax() for x in unseen])
    times = time_in_turns(
        {name: runner(e, {"image": unseen[0]}) for name, e in built.items()}, 7, 0.1
    )
    return {
        "model": "ResNet-50",
        "int8 ms": 1e3 * median(times["int8"]),
        "against float32": speed_ratio(times, "int8", "float32"),
        "same top class %": 100 * np.mean(top["int8"] == top["float32"]),
        "ONNX Runtime's quantizer %": 100 * np.mean(top["peer"] == top["float32"]),
    }


def lenet():
    import bayesian_networks
    import digits

    network = bayesian_networks.LENET
    training, (images, labels) = digits.load(network)
    mod = bayesian_networks.ordinary(network, digits.train(network, *training), len(images))
    versions = {"float32": mod, "int8": schedlib.quantize(mod, [training[0][: len(images)]])}
    logits = {
        name: runner(schedlib.compile(m), {"x": images})().numpy() for name, m in versions.items()
    }
    return {"model": "LeNet-5"} | {
        f"{n} accuracy %": 100 * np.mean(y.argmax(1) == labels) for n, y in logits.items()
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["dense", "no_target", "models"])
    if (part := parser.parse_args().part) == "no_target":
        with tempfile.TemporaryDirectory() as folder:
            rows = [without_a_target(shape, folder) for shape in common.DENSE_SHAPES[1::3]]
        common.report("int8-no-target", rows, list(rows[0])[1:])
    elif part == "dense":
        rows = [dense(shape, schedlib.resolve_target()) for shape in common.DENSE_SHAPES]
        common.report("int8-dense", rows, list(rows[0])[2:])
    else:
        with tempfile.TemporaryDirectory() as folder:
            common.report("int8-models", [resnet(folder), lenet()])
