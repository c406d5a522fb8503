"""One token after a context of 256, beside ONNX Runtime, and with 4-bit weights llama.cpp too."""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import common
import numpy as np
import onnx
import torch
import transformers
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

from schedlib.cli.timing import speed_ratio, time_in_turns

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import generate

CONTEXT, TOKENS = 256, 32


def in_four_bits(path):
    if not (result := path.with_suffix(".4.onnx")).exists():
        quantizer = MatMulNBitsQuantizer(
            onnx.load(path), block_size=32, is_symmetric=True, accuracy_level=4
        )
        quantizer.process()
        quantizer.model.save_model_to_file(str(result), use_external_data_format=True)
    return result


def llama_cpp(original, folder, programs):
    """Tokens a second in Q4_0, from `llama-bench`. The file needs no vocabulary."""
    import gguf

    config, plain, small = original.config, Path(folder, "f32.gguf"), Path(folder, "q4_0.gguf")
    if not small.exists():
        writer = gguf.GGUFWriter(plain, "llama")
        writer.add_tokenizer_model("none")
        writer.add_vocab_size(config.vocab_size)
        writer.add_context_length(config.max_position_embeddings)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_block_count(config.num_hidden_layers)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
        for name, weights in original.named_parameters():
            writer.add_tensor(names.get_name(name, (".weight",)), weights.numpy(force=True))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        command = [programs / "llama-quantize", "--pure", plain, small, "Q4_0"]
        subprocess.run(command, check=True, capture_output=True)
    settings = {"-d": CONTEXT, "-n": TOKENS, "-p": 0, "-t": common.thread_count(), "-o": "json"}
    command = [programs / "llama-bench", "-m", small, *map(str, itertools.chain(*settings.items()))]
    (result,) = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    return median(result["samples_ts"])


@torch.no_grad()
def measure(name, four_bits, folder, programs):
    source = generate.MODELS[name]
    original = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    if not (path := Path(folder, f"{name} step.onnx")).exists():
        generate.export(original, path)
    model = generate.build(path, CONTEXT + TOKENS, four_bits)
    text = " ".join((Path(__file__).parents[1] / "LICENSE").read_text().split())
    prompt = transformers.AutoTokenizer.from_pretrained(source)(text[:3000]).input_ids[:CONTEXT]
    tokens = list(itertools.islice(generate.generate(model, prompt), TOKENS))
    wanted = original(torch.tensor([prompt + tokens])).logits[0, CONTEXT - 1 : -1].argmax(1)

    session = common.onnx_session(in_four_bits(path) if four_bits else path)
    names, token = [given.name for given in session.get_inputs()], np.array([tokens[:1]])
    caches = [np.zeros(spec.shape, spec.dtype) for spec in model.inputs[1:-1]]
    empty = [cache[:, :, :0] for cache in caches]
    _, *past = session.run(None, dict(zip(names, [np.array([prompt]), *empty], strict=True)))
    _, *caches = model(np.array([prompt]), *caches, np.array([0]))
    feed, length = dict(zip(names, [token, *past], strict=True)), np.array([CONTEXT])
    runs = {"ours": lambda: model(token, *caches, length), "peer": lambda: session.run(None, feed)}
    times = time_in_turns(runs, 11, 0.15)
    row = {
        "model": name,
        "weights": "4 bits" if four_bits else "float32",
        "tokens a second": 1 / median(times["ours"]),
        "speed": speed_ratio(times, "ours", "peer"),
        f"of {TOKENS} tokens, PyTorch's": int((wanted.numpy() == tokens).sum()),
    }
    if four_bits and programs and original.config.model_type == "llama":
        rivals = [
            (time_in_turns({"ours": runs["ours"]}, 3), llama_cpp(original, folder, programs))
            for _ in range(3)
        ]
        row["against llama.cpp"] = median(1 / median(t["ours"]) / theirs for t, theirs in rivals)
        row["llama.cpp's tokens a second"] = median(theirs for _, theirs in rivals)
    return row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", metavar="FOLDER", help="for the exports, which are reused")
    parser.add_argument(
        "--llama-cpp", type=Path, metavar="FOLDER", help="of its programs; needs gguf"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        cases = itertools.product(generate.MODELS, (False, True))
        rows = [measure(*case, options.keep or scratch, options.llama_cpp) for case in cases]
    common.report("decoding", rows)
