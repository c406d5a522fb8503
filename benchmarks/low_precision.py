"""Others' quantized models, 16-bit floats, 4-bit weights and dynamic int8, all untuned."""

import re
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median

import common
import networks
import numpy as np
import onnx
import tvm
from onnx import helper, numpy_helper
from onnxruntime import quantization
from quantized import quantized_by_onnx_runtime

import schedlib
from schedlib.cli.timing import speed_ratio, time_in_turns

RANDOM = np.random.default_rng(0)


def exported(name):
    def path(folder):
        import dynamic_models  # It needs PyTorch.

        return dynamic_models.exported(name, folder)[1]

    return path


NETWORKS = {
    "ResNet-50": networks.resnet50,
    "MobileNetV2": networks.mobilenet_v2,
    "MiniLM": networks.minilm,
    **{name: exported(name) for name in ("BERT", "ViT", "SST-2")},
}


def feed_for(path):
    """One image, or 128 tokens."""
    feed = {}
    for given in onnx.load(path, load_external_data=False).graph.input:
        if given.type.tensor_type.elem_type == onnx.TensorProto.FLOAT:
            feed[given.name] = RANDOM.standard_normal((1, 3, 224, 224), "float32")
        else:
            ids = RANDOM.integers(1000, 30000, (1, 128))
            feed[given.name] = ids if given.name == "input_ids" else np.ones_like(ids)
    return feed


def ours(path, feed, **settings):
    mod = schedlib.from_onnx(path, {name: x.shape for name, x in feed.items()})
    model = schedlib.load(schedlib.compile(mod, **settings))
    return lambda: model.run(feed)[0]


def theirs(path, feed):
    session = common.onnx_session(path)
    return lambda: session.run(None, feed)[0]


def distance(got, wanted):
    return float(np.linalg.norm(np.float64(got) - wanted) / np.linalg.norm(wanted))


def dynamically_quantized(path, folder):
    result = Path(folder, f"{path.stem} dynamic.onnx")
    if not result.exists():
        model = onnx.load(path)
        del model.graph.value_info[:]  # The quantizer transposes weights, and trips over these.
        quantization.quantize_dynamic(model, result)
    return result


def others(folder, names):
    for name in names or ("ResNet-50", "MobileNetV2", "MiniLM", "BERT"):
        feed = feed_for(original := NETWORKS[name](folder))
        if "image" in feed:
            path = quantized_by_onnx_runtime(original, [feed["image"]])
        else:
            path = dynamically_quantized(original, folder)
        runs, wanted = (
            {"ours": ours(path, feed), "peer": theirs(path, feed)},
            theirs(original, feed)(),
        )
        times = time_in_turns(runs, 11, 0.1)
        row = {
            "model": name,
            "ms": 1e3 * median(times["ours"]),
            "speed": speed_ratio(times, "ours", "peer"),
        }
        yield row | {f"error, {side}": distance(run(), wanted) for side, run in runs.items()}


def bfloat16(folder, names):
    import openvino

    for name in names or ("BERT", "ViT", "ResNet-50"):
        feed = feed_for(path := NETWORKS[name](folder))
        runs = {kind: ours(path, feed, precision=kind) for kind in ("bfloat16", "float32")}
        network = openvino.Core().read_model(path)
        network.reshape({key: list(x.shape) for key, x in feed.items()})
        peer = openvino.compile_model(
            network, "CPU", {"INFERENCE_NUM_THREADS": common.thread_count()}
        )
        times = time_in_turns(runs | {"peer": lambda peer=peer, feed=feed: peer(feed)}, 9, 0.1)
        yield {
            "model": name,
            "speed": speed_ratio(times, "bfloat16", "float32"),
            "against OpenVINO": speed_ratio(times, "bfloat16", "peer"),
            "error": distance(runs["bfloat16"](), runs["float32"]()),
        }


def float16(_folder, _names):
    """Sums and results are float32, and packing is inside the timing."""
    target = schedlib.resolve_target()
    for shape in common.DENSE_SHAPES:
        runs = {}
        for dtype in ("float16", "bfloat16", "float32"):
            func = common.matmul(*shape, (dtype, dtype, "float32"))
            kernel = tvm.compile(schedlib.apply_schedule(func, target=target), target)["main"]
            runs[dtype] = lambda kernel=kernel, x=common.random_tensors(func): kernel(*x)  # noqa: B008
        times = common.in_short_turns(runs, 1)
        speeds = {dtype: speed_ratio(times, dtype, "float32") for dtype in ("float16", "bfloat16")}
        yield {"shape": "{}×{}×{} {}".format(*shape)} | speeds


def four_bit_layers(path, rows, level, sizes):
    """Enough layers for 128 MB of weights, in groups of 32."""
    nodes, weights, count = [], [], len(sizes) * (2**28 // (len(sizes) * sizes[0] * sizes[-1]))
    for layer in range(count):
        depth, columns = sizes[layer % len(sizes)], sizes[(layer + 1) % len(sizes)]
        codes = RANDOM.integers(0, 256, (columns, depth // 32, 16), "uint8")
        scales = RANDOM.standard_normal((columns, depth // 32), "float32") / np.float32(
            4.6 * depth**0.5
        )
        weights += map(
            numpy_helper.from_array, (codes, scales), names := (f"w{layer}", f"s{layer}")
        )
        settings = {"K": depth, "N": columns, "bits": 4, "block_size": 32, "accuracy_level": level}
        inputs, outputs = [f"x{layer}", *names], [f"x{layer + 1}"]
        nodes.append(
            helper.make_node("MatMulNBits", inputs, outputs, domain="com.microsoft", **settings)
        )
    ends = [[helper.make_tensor_value_info(f"x{n}", 1, [rows, sizes[0]])] for n in (0, count)]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "layers", *ends, weights)
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)
    return {"x0": RANDOM.standard_normal((rows, sizes[0]), "float32")}


def four_bits(folder, _names):
    path, wide, narrow = Path(folder, "layers.onnx"), (4096,), (1536, 8960)
    for rows, level, sizes in [
        (1, 4, wide),
        (1, 4, narrow),
        (1, 0, wide),
        (64, 4, wide),
        (64, 0, wide),
    ]:
        feed = four_bit_layers(path, rows, level, sizes)
        runs = {"ours": ours(path, feed), "peer": theirs(path, feed)}
        times = time_in_turns(runs, 11 if rows == 1 else 5, 0.1)
        yield {
            "layers": "×".join(map(str, (rows, sizes[-1], sizes[0]))),
            "accuracy level": level,
            "ms": 1e3 * median(times["ours"]),
            "speed": speed_ratio(times, "ours", "peer"),
            "difference": distance(runs["ours"](), runs["peer"]()),
        }


def sentiment(folder, _names):
    """DistilBERT's logits, on 200 sentences of Python's own manual."""
    from dynamic_models import MODELS
    from transformers import AutoTokenizer

    text = " ".join(" ".join(topics.values()).split())
    sentences = sorted(set(re.findall(r"(?<=\. )[A-Z][a-z]+ [a-z ,]{40,200}\.", text)))[:200]
    tokenize = AutoTokenizer.from_pretrained(MODELS["SST-2"][1])
    feeds = [dict(tokenize(s, return_tensors="np", return_token_type_ids=False)) for s in sentences]
    path, library = NETWORKS["SST-2"](folder), Path(folder, "sentiment.so")
    mod = schedlib.quantize(schedlib.from_onnx(path), config=schedlib.QConfig(mode="dynamic"))
    schedlib.compile(mod).export_library(str(library))
    files = {"schedlib": library, "ONNX Runtime": dynamically_quantized(path, folder)}
    model, peer, original = (
        schedlib.load(library),
        *map(common.onnx_session, (files["ONNX Runtime"], path)),
    )
    runs = {"schedlib": model.run, "ONNX Runtime": lambda feed: peer.run(None, feed)}
    wanted = np.concatenate([original.run(None, feed)[0] for feed in feeds])
    times = time_in_turns(
        {n: lambda run=run: [*map(run, feeds[:20])] for n, run in runs.items()}, 7
    )
    for name, run in runs.items():
        logits = np.concatenate([run(feed)[0] for feed in feeds])
        yield {
            "quantizer": name,
            "sentences": len(feeds),
            "error": distance(logits, wanted),
            "same class %": 100 * np.mean(logits.argmax(1) == wanted.argmax(1)),
            "MB": files[name].stat().st_size / 1e6,
            "against ONNX Runtime": speed_ratio(times, name, "ONNX Runtime"),
        }


if __name__ == "__main__":
    part, rows = common.run_chosen_part(__doc__, others, bfloat16, float16, four_bits, sentiment)
    common.report(f"low-{part.replace('_', '-')}", rows, ["speed", "float16", "bfloat16"])
