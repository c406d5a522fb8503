"""From a PyTorch module to a compiled model, through `torch.export`. Needs the `examples` extra."""

import numpy as np
import torch
from torch import nn

import schedlib

model = nn.Sequential(
    nn.Conv2d(3, 32, 3, padding=1),
    nn.BatchNorm2d(32),
    nn.ReLU(),
    nn.MaxPool2d(2),
    nn.Conv2d(32, 64, 3),
    nn.GELU(),
    nn.AdaptiveAvgPool2d(1),
    nn.Flatten(),
    nn.Linear(64, 10),
).eval()
batch = {0: torch.export.Dim("batch")}
mod = schedlib.from_torch(model, torch.randn(2, 3, 64, 64), dynamic_shapes=(batch,))
print(schedlib.explain(schedlib.apply_schedule(mod)))

fast, images = schedlib.load(schedlib.compile(mod)), torch.randn(5, 3, 64, 64)
with torch.no_grad():
    np.testing.assert_allclose(fast(images)[0], model(images).numpy(), atol=1e-5)
print("The outputs match PyTorch's.")
