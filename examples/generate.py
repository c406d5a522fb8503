"""Generate text greedily: a prompt and then token by token, from one library.

Needs PyTorch, transformers and onnxscript, and downloads the model (SmolLM2 is 270 MB).
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from torch.export import Dim

import schedlib

MODELS = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "distilgpt2": "distilbert/distilgpt2"}


class Step(torch.nn.Module):
    """New tokens and the past keys and values in; the next token's logits and the present out."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, past):
        cache = transformers.DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys[:, :, :0], values[:, :, :0], layer)
            cache.layers[layer].keys, cache.layers[layer].values = keys, values
        logits = self.model(input_ids, past_key_values=cache, logits_to_keep=1).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


@torch.no_grad()
def export(model, path):
    tokens = torch.zeros(1, 3, dtype=torch.long)
    cache = model(torch.zeros(1, 5, dtype=torch.long), use_cache=True).past_key_values
    past = [x.contiguous() for layer in cache.layers for x in (layer.keys, layer.values)]
    shapes = ({1: Dim("length", max=512)}, [{2: Dim("past", max=511)}] * len(past))
    torch.onnx.export(
        Step(model).eval(), (tokens, past), path, dynamic_shapes=shapes, verbose=False
    )


def build(path, capacity, four_bits):
    mod = schedlib.from_onnx(path)
    if four_bits:
        config = schedlib.QConfig(mode="weights", nbit_weight=4, round_inputs=True)
        mod = schedlib.quantize(mod, config=config)
    return schedlib.load(schedlib.compile(schedlib.with_fixed_cache(mod, capacity)))


def generate(model, prompt):
    """Each step returns the caches that it was given, with its own tokens added."""
    caches = [np.zeros(spec.shape, spec.dtype) for spec in model.inputs[1:-1]]
    tokens, length = prompt, 0
    while True:
        logits, *caches = model(np.array([tokens]), *caches, np.array([length]))
        tokens, length = [int(logits.argmax())], length + len(tokens)
        yield tokens[0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The three primary colours are")
    parser.add_argument("--model", choices=MODELS, default="smollm2")
    parser.add_argument("--tokens", type=int, default=40)
    parser.add_argument("--four-bits", action="store_true")
    options = parser.parse_args()

    source = MODELS[options.model]
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    original = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    prompt = tokenizer(options.prompt).input_ids
    with tempfile.TemporaryDirectory() as folder:
        export(original, path := Path(folder, "step.onnx"))
        model = build(path, len(prompt) + options.tokens, options.four_bits)

    steps = generate(model, prompt)
    tokens, start = [next(steps)], time.perf_counter()
    tokens += [next(steps) for _ in range(options.tokens - 1)]
    seconds = time.perf_counter() - start
    print(tokenizer.decode(prompt + tokens))
    print(f"{(len(tokens) - 1) / seconds:.0f} tokens a second")
    with torch.no_grad():
        chosen = original(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].argmax(1)
    print(f"PyTorch would have chosen {(chosen.numpy() == tokens).sum()} of the {len(tokens)} too")
