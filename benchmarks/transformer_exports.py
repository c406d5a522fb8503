"""Six unmodified Hugging Face models, exported with open dimensions by both routes, once."""

from dataclasses import dataclass
from pathlib import Path

import torch
import transformers


@dataclass(frozen=True)
class Entry:
    """A published architecture at full size. Speed does not depend on the weights, so they are
    random, and nothing is downloaded."""

    build: object
    longest: int | None = None  # of a text model's sequences
    sample: tuple[str, tuple[int, ...]] | None = None  # another model's input, without its batch

    def model(self):
        torch.manual_seed(0)
        return self.build().eval()

    def inputs(self, batch, length):
        random = torch.Generator().manual_seed(batch * length)
        if self.sample:
            return {self.sample[0]: torch.randn(batch, *self.sample[1], generator=random)}
        mask = torch.ones(batch, length, dtype=torch.long)
        mask[1:, -length // 4 :] = 0
        ids = torch.randint(30000, (batch, length), generator=random)
        return {"input_ids": ids, "attention_mask": mask}

    def dynamic_shapes(self):
        axes = {0: torch.export.Dim("batch", max=64)}
        if self.longest:
            axes[1] = torch.export.Dim("length", max=self.longest)
        return dict.fromkeys(self.inputs(2, 16), axes)


def _smollm2():
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(
            vocab_size=49152, tie_word_embeddings=True, use_cache=False, **sizes, **heads
        )
    )


MODELS = {
    "distilbert": Entry(lambda: transformers.DistilBertModel(transformers.DistilBertConfig()), 511),
    "t5": Entry(lambda: transformers.T5EncoderModel(transformers.T5Config()), 512),
    "gpt2": Entry(
        lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False)), 1023
    ),
    "smollm2": Entry(_smollm2, 2048),
    "vit": Entry(
        lambda: transformers.ViTModel(transformers.ViTConfig()),
        sample=("pixel_values", (3, 224, 224)),
    ),
    "whisper": Entry(
        lambda: transformers.WhisperModel(transformers.WhisperConfig()).encoder,
        sample=("input_features", (80, 3000)),
    ),
}
CHECKED_AT = (3, 21)  # another batch and length than the export's


def exported(name, cache):
    """The folder with model.pt2, model.onnx, and PyTorch's answer in wanted.pt."""
    folder, entry = Path(cache) / name, MODELS[name]
    if not (folder / "wanted.pt").exists():
        folder.mkdir(parents=True, exist_ok=True)
        model, example, shapes = entry.model(), entry.inputs(2, 16), entry.dynamic_shapes()
        with torch.no_grad():
            program = torch.export.export(model, (), example, dynamic_shapes=shapes)
            torch.export.save(program, folder / "model.pt2")
            path = folder / "model.onnx"
            torch.onnx.export(model, (), path, kwargs=example, dynamic_shapes=shapes, verbose=False)
            torch.save(model(**entry.inputs(*CHECKED_AT))[0], folder / "wanted.pt")
    return folder
