"""PyTorch models as `torch.onnx.export` writes them today, with static shapes."""

from pathlib import Path

import torch
import transformers
from torch import nn


class UNet(nn.Module):
    """Half of its levels grow by transposed convolutions, and half by bilinear resizing."""

    def __init__(self, widths=(16, 32, 64, 128, 256)):
        super().__init__()
        self.down = nn.ModuleList(map(self.twice, (3, *widths), widths))
        steps = list(zip(widths[:0:-1], widths[-2::-1], strict=True))
        self.grow = nn.ModuleList(
            nn.ConvTranspose2d(ins, outs, 2, 2)
            if level % 2
            else nn.Sequential(nn.Conv2d(ins, outs, 1), nn.Upsample(None, 2, "bilinear"))
            for level, (ins, outs) in enumerate(steps)
        )
        self.up = nn.ModuleList(self.twice(ins, outs) for ins, outs in steps)
        self.head = nn.Conv2d(widths[0], 2, 1)

    @staticmethod
    def twice(ins, outs):
        first, second = (nn.Conv2d(n, outs, 3, padding=1) for n in (ins, outs))
        return nn.Sequential(first, nn.ReLU(), second, nn.ReLU())

    def forward(self, image):
        skips = [x := self.down[0](image)]
        for block in self.down[1:]:
            skips.append(x := block(nn.functional.max_pool2d(x, 2)))
        for grow, block, skip in zip(self.grow, self.up, skips[-2::-1], strict=True):
            x = block(torch.cat([skip, grow(x)], 1))
        return self.head(x)


def _pretrained(kind, source):
    model = getattr(transformers, kind).from_pretrained(source, dtype=torch.float32)
    model.config.use_cache = False
    return model


def _segformer():
    """B0, with ADE20K's classes and random weights."""
    config = transformers.SegformerConfig(num_labels=150)
    return transformers.SegformerForSemanticSegmentation(config)


def _detr():
    backbone = transformers.ResNetConfig(out_features=["stage4"])
    return transformers.DetrForObjectDetection(transformers.DetrConfig(backbone_config=backbone))


# name: (the model, its input's shape)
MODELS = {
    "BERT": (lambda: _pretrained("BertModel", "google-bert/bert-base-uncased"), (1, 384)),
    "GPT-2": (lambda: _pretrained("GPT2LMHeadModel", "openai-community/gpt2"), (1, 256)),
    "Whisper's encoder": (
        lambda: _pretrained("WhisperModel", "openai/whisper-tiny").encoder,
        (1, 80, 3000),
    ),
    "wav2vec 2.0": (
        lambda: _pretrained("Wav2Vec2ForCTC", "facebook/wav2vec2-base-960h"),
        (1, 48000),
    ),
    "ViT": (
        lambda: _pretrained("ViTForImageClassification", "google/vit-base-patch16-224"),
        (1, 3, 224, 224),
    ),
    "DETR": (_detr, (1, 3, 384, 512)),
    "U-Net": (UNet, (1, 3, 256, 256)),
    "SegFormer": (_segformer, (1, 3, 512, 512)),
}


@torch.no_grad()
def exported(name, folder):
    if not (path := Path(folder, f"{name} static.onnx")).exists():
        torch.manual_seed(0)
        make, shape = MODELS[name]
        model = make().eval()
        is_text = getattr(model, "main_input_name", "") == "input_ids"
        example = torch.randint(1000, 30000, shape) if is_text else torch.randn(shape)
        torch.onnx.export(model, (example,), path, verbose=False)
    return path
