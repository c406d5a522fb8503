"""Pretrained Hugging Face models, unmodified, with an open batch and length, by both routes."""

import argparse
import copy
import tempfile
import time
from pathlib import Path
from statistics import geometric_mean, median
from unittest import mock

import common
import numpy as np
import torch
import transformers
import tvm
from torch.export import Dim

import schedlib
from schedlib.base.environment import thread_count
from schedlib.cli.models import relative_error
from schedlib.cli.timing import speed_ratio, time_in_turns


def text(batch, length):
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[1:, -2:] = 0
    return {"input_ids": torch.randint(1000, 30000, (batch, length)), "attention_mask": mask}


def images(batch, _length):
    return {"pixel_values": torch.randn(batch, 3, 224, 224)}


def sound(batch, _length):
    return {"input_features": torch.randn(batch, 80, 3000)}


MODELS = {
    "DistilBERT": ("DistilBertModel", "distilbert/distilbert-base-uncased", text),
    "T5's encoder": ("T5EncoderModel", "google-t5/t5-small", text),
    "GPT-2": ("GPT2LMHeadModel", "openai-community/gpt2", text),
    "SmolLM2-135M": ("LlamaForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct", text),
    "ViT": ("ViTForImageClassification", "google/vit-base-patch16-224", images),
    "Whisper's encoder": ("WhisperModel", "openai/whisper-tiny", sound),
}
BY_BOTH_ROUTES = list(MODELS)
MODELS["BERT"] = ("BertModel", "google-bert/bert-base-uncased", text)
MODELS["SST-2"] = (
    "DistilBertForSequenceClassification",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    text,
)


def pretrained(name):
    kind, source, _ = MODELS[name]
    model = getattr(transformers, kind).from_pretrained(source, dtype=torch.float32).eval()
    model.config.use_cache = False
    return model.encoder if kind == "WhisperModel" else model


@torch.no_grad()
def exported(name, folder):
    """The .pt2 file and the ONNX file."""
    paths, inputs = [Path(folder, name + end) for end in (".pt2", ".onnx")], MODELS[name][2]
    if not all(map(Path.exists, paths)):
        axes = {0: Dim("batch", max=64)} | ({1: Dim("length", max=511)} if inputs is text else {})
        shapes = dict.fromkeys(example := inputs(2, 8), axes)
        program = torch.export.export(model := pretrained(name), (), example, dynamic_shapes=shapes)
        torch.export.save(program, paths[0])
        torch.onnx.export(model, (), paths[1], kwargs=example, dynamic_shapes=shapes, verbose=False)
    return paths


def routes(name, folder):
    paths, inputs, models, row = exported(name, folder), MODELS[name][2], {}, {"model": name}
    readers = {"PyTorch": schedlib.from_torch, "ONNX": schedlib.from_onnx}
    for (route, read), path in zip(readers.items(), paths, strict=True):
        start = time.perf_counter()
        models[route] = schedlib.load(schedlib.compile(read(path)))
        row[f"{route} seconds"] = time.perf_counter() - start
    session, speeds, errors = common.onnx_session(paths[1]), {route: {} for route in models}, []
    for size in [(b, n) for b in (1, 4) for n in ((8, 64, 384) if inputs is text else [0])]:
        feed = {key: value.numpy() for key, value in inputs(*size).items()}
        runs = {route: lambda m=model, feed=feed: m.run(feed) for route, model in models.items()}
        wanted = session.run(None, feed)[0]
        errors += [relative_error(run()[0], wanted) for run in runs.values()]
        runs["peer"] = lambda feed=feed: session.run(None, feed)
        times = time_in_turns(runs, 3 if size[1] in (0, 384) else 5, 0.03)
        for route in models:
            speeds[route]["{}×{}".format(*size)] = speed_ratio(times, route, "peer")
    for route, own in speeds.items():
        print(name, route, {size: round(speed, 2) for size, speed in own.items()}, flush=True)
        row |= {route: geometric_mean(own.values()), f"{route} least": min(own.values())}
    return row | {"error": max(errors)}


@torch.no_grad()
def against_inductor(name, folder):
    """Each back end's time to its first result, with cold caches, and then its speed."""
    model, feed, runs, row = pretrained(name), MODELS[name][2](1, 128), {}, {"model": name}
    cold = {"TORCHINDUCTOR_CACHE_DIR": tempfile.mkdtemp(dir=folder)}
    torch.compiler.reset()
    with mock.patch.dict("os.environ", cold), torch._inductor.config.patch(freezing=True):
        for backend in ("inductor", "schedlib"):
            fast, start = torch.compile(copy.deepcopy(model), backend=backend), time.perf_counter()
            assert relative_error(fast(**feed)[0].numpy(), model(**feed)[0].numpy()) < 1e-3
            row[f"{backend} seconds"] = time.perf_counter() - start
            runs[backend] = lambda fast=fast: fast(**feed)
        return row | {"speed": speed_ratio(time_in_turns(runs, 11, 0.1), "schedlib", "inductor")}


def overheads():
    """Of `Model.run` on a model that does next to nothing, and of the checks in an embedding."""
    layer, ids = torch.nn.Embedding(30000, 768), torch.randint(30000, (1, 128))
    tiny = schedlib.compile(schedlib.from_torch(torch.nn.ReLU(), x := torch.zeros(16)))
    with mock.patch("schedlib.pipeline.jobs.with_index_checks", lambda func, _: func):
        unchecked = schedlib.compile(schedlib.from_torch(layer, ids), cache=False)
    checked = schedlib.compile(schedlib.from_torch(layer, ids))

    def bare(executable, value):
        main = tvm.relax.VirtualMachine(executable, tvm.cpu())["main"]
        return lambda tensor=tvm.runtime.tensor(value.numpy()): main(tensor)  # noqa: B008

    model, feed = schedlib.load(tiny), {"input": np.asarray(x)}
    runs = {"Model.run": lambda: model.run(feed), "bare call": bare(tiny, x)}
    runs |= {"checked embedding": bare(checked, ids), "unchecked embedding": bare(unchecked, ids)}
    return [{"call": n, "µs": 1e6 * median(t)} for n, t in time_in_turns(runs, 15).items()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["routes", "inductor", "overheads"])
    parser.add_argument("--only", nargs="+", metavar="NAME")
    parser.add_argument("--keep", metavar="FOLDER", help="for the exports, which are reused")
    options = parser.parse_args()
    torch.set_num_threads(thread_count())
    with tempfile.TemporaryDirectory() as scratch:
        if options.part == "routes":
            rows = [
                routes(name, options.keep or scratch) for name in options.only or BY_BOTH_ROUTES
            ]
        elif options.part == "inductor":
            names = options.only or ["DistilBERT", "T5's encoder", "ViT"]
            rows = [against_inductor(name, scratch) for name in names]
        else:
            rows = overheads()
    common.report(f"dynamic-{options.part}", rows, ["PyTorch", "ONNX", "speed"])
