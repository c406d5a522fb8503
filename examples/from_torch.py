"""From a PyTorch module to a compiled model, through `torch.export`. Needs the `examples` extra."""

import numpy as np
import torch
import tvm
from torch import nn
from tvm.relax.frontend.torch import from_exported_program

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
image = torch.randn(1, 3, 64, 64)

with torch.no_grad():
    wanted = model(image).numpy()
    mod = from_exported_program(torch.export.export(model, (image,)), unwrap_unit_return_tuple=True)

print(schedlib.explain(schedlib.apply_schedule(mod)))
vm = tvm.relax.VirtualMachine(schedlib.compile(mod), tvm.cpu())
got = vm["main"](tvm.runtime.tensor(image.numpy())).numpy()
np.testing.assert_allclose(got, wanted, atol=1e-5)
print("The outputs match PyTorch's.")
