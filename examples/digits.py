"""Real handwritten digits at 28×28, and a small trainer for the networks that read them.

The digits are scikit-learn's copy of the UCI set "Optical Recognition of Handwritten Digits",
by E. Alpaydin and C. Kaynak, enlarged from 8×8.
"""

import numpy as np
import torch
from bayesian_networks import input_shape, weight_shapes
from sklearn.datasets import load_digits
from torch.nn import functional

TEST_SIZE = 600


def load(network):
    """(training images, labels), (test images, labels)"""
    digits = load_digits()
    small = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32)
    images = functional.interpolate(small, size=28, mode="bilinear").numpy()
    order = np.random.default_rng(0).permutation(len(images))
    images, labels = images.reshape(input_shape(network, -1))[order], digits.target[order]
    return (images[TEST_SIZE:], labels[TEST_SIZE:]), (images[:TEST_SIZE], labels[:TEST_SIZE])


def forward(network, weights, x):
    """`weights` is a (weight, bias) for each layer."""
    supply = iter(weights)
    for index, spec in enumerate(network, start=1):
        if spec == "pool":
            x = functional.max_pool2d(x, 2)
            continue
        if isinstance(spec[0], tuple):
            x = functional.conv2d(x, *next(supply), padding=spec[1])
        else:
            x = functional.linear(x.flatten(1), *next(supply))
        x = x if index == len(network) else x.relu()
    return x


def train(network, images, labels, epochs=60):
    """Mean-field variational inference. Returns parameters for `bayesian_networks.bayesian`."""
    torch.manual_seed(0)
    shapes = [part for shape in weight_shapes(network) for part in (shape, shape[:1])]
    means = [torch.randn(s) * (2 / np.prod(s[1:])) ** 0.5 * (len(s) > 1) for s in shapes]
    log_deviations = [torch.full(s, -4.5) for s in shapes]
    optimizer = torch.optim.Adam([p.requires_grad_() for p in means + log_deviations], 2e-3)
    x, y, prior = torch.tensor(images), torch.tensor(labels), 0.1
    for _ in range(epochs):
        for batch in torch.randperm(len(x)).split(64):
            pairs = list(zip(means, log_deviations, strict=True))
            drawn = [mean + log.exp() * torch.randn_like(mean) for mean, log in pairs]
            logits = forward(network, zip(drawn[::2], drawn[1::2], strict=True), x[batch])
            divergence = sum(((m**2 + (2 * s).exp()) / (2 * prior**2) - s).sum() for m, s in pairs)
            loss = functional.cross_entropy(logits, y[batch]) + 0.01 * divergence / len(x)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    moments = [(m.detach().numpy(), (2 * s).exp().detach().numpy()) for m, s in pairs]
    return [[*weight, *bias] for weight, bias in zip(moments[::2], moments[1::2], strict=True)]


def monte_carlo(network, parameters, images, samples=100):
    """Class probabilities, averaged over draws of the weights."""
    tensors = [[torch.tensor(part) for part in layer] for layer in parameters]

    def draw():
        weights = [[m + v.sqrt() * torch.randn_like(m) for m, v in (p[:2], p[2:])] for p in tensors]
        return forward(network, weights, torch.tensor(images)).softmax(1)

    return (sum(draw() for _ in range(samples)) / samples).numpy()
