"""The networks that the benchmarks run, as ONNX files."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


class Builder:
    """Writes a CNN's nodes. A weight comes from `trained` by name, or else is drawn at random."""

    def __init__(self, trained=None):
        self.nodes, self.weights, self.trained = [], [], trained
        self.random = np.random.default_rng(0)

    def node(self, operator, *inputs, **attributes):
        output = f"{operator}{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        return output

    def weight(self, name, drawn):
        values = self.trained[name] if self.trained else drawn
        self.weights.append(numpy_helper.from_array(np.float32(values), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def conv(self, x, ins, outs, size, stride=1, groups=1, name="", gain=1.0):
        """A convolution and its batch norm."""
        shape = (outs, ins // groups, size, size)
        drawn = self.random.standard_normal(shape) * gain / np.prod(shape[1:]) ** 0.5
        kernel = self.weight(f"{name}.convolution.weight", drawn)
        x = self.node("Conv", x, kernel, strides=[stride] * 2, pads=[size // 2] * 4, group=groups)
        centres = {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1}
        statistics = [
            self.weight(
                f"{name}.normalization.{part}", centre + self.random.uniform(-0.2, 0.2, outs)
            )
            for part, centre in centres.items()
        ]
        return self.node("BatchNormalization", x, *statistics)

    def relu6(self, x):
        return self.node("Clip", x, self.weight("", 0), self.weight("", 6))

    def integers(self, values):
        self.weights.append(numpy_helper.from_array(np.int64(values), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def every_other(self, x, top, left):
        bounds = ([top, left], [2**30] * 2, [2, 3], [2, 2])
        return self.node("Slice", x, *map(self.integers, bounds))

    def model(self, inputs, outputs):
        graph = helper.make_graph(self.nodes, "network", inputs, outputs, self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)

    def classifier(self, x, width, path, name="", **shapes):
        x = self.node("Flatten", self.node("GlobalAveragePool", x))
        drawn = self.random.standard_normal((1000, width)) / width**0.5
        weights = self.weight(f"{name}.weight", drawn), self.weight(f"{name}.bias", drawn[:, 0])
        return self.saved(self.node("Gemm", x, *weights, transB=1), path, **shapes)

    def saved(self, y, path, takes=(1, 3, 224, 224), gives=(1, 1000)):
        inputs = [helper.make_tensor_value_info("image", TensorProto.FLOAT, takes)]
        outputs = [helper.make_tensor_value_info(y, TensorProto.FLOAT, gives)]
        onnx.save(self.model(inputs, outputs), path)
        return Path(path)


def resnet50(folder, trained=None):
    """v1.5, with its weights named as in microsoft/resnet-50."""
    net = Builder(trained)
    x = net.node("Relu", net.conv("image", 3, 64, 7, 2, name="resnet.embedder.embedder"))
    x, ins = net.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), 64
    for stage, count in enumerate((3, 4, 6, 3)):
        width = 64 << stage
        for index in range(count):
            name = f"resnet.encoder.stages.{stage}.layers.{index}"
            stride = 2 if stage and not index else 1
            y = net.node("Relu", net.conv(x, ins, width, 1, name=f"{name}.layer.0"))
            y = net.node("Relu", net.conv(y, width, width, 3, stride, name=f"{name}.layer.1"))
            y = net.conv(y, width, 4 * width, 1, name=f"{name}.layer.2")
            if not index:
                x = net.conv(x, ins, 4 * width, 1, stride, name=f"{name}.shortcut")
            x, ins = net.node("Relu", net.node("Add", y, x)), 4 * width
    return net.classifier(x, ins, Path(folder, "resnet50.onnx"), "classifier.1")


def mobilenet_v2(folder):
    net = Builder()
    x, ins = net.relu6(net.conv("image", 3, 32, 3, 2)), 32
    stages = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1)]
    for expansion, outs, count, first_stride in [*stages, (6, 160, 3, 2), (6, 320, 1, 1)]:
        for index in range(count):
            wide, stride = ins * expansion, 1 if index else first_stride
            y = net.relu6(net.conv(x, ins, wide, 1, gain=1.4)) if expansion > 1 else x
            y = net.conv(
                net.relu6(net.conv(y, wide, wide, 3, stride, wide, gain=1.4)), wide, outs, 1
            )
            x, ins = net.node("Add", x, y) if index else y, outs
    return net.classifier(
        net.relu6(net.conv(x, ins, 1280, 1)), 1280, Path(folder, "mobilenet.onnx")
    )


def minilm(_folder):
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


def squeezenet(folder):
    """v1.1."""
    net = Builder()
    x, ins = net.node("Relu", net.conv("image", 3, 64, 3, 2, gain=1.4)), 64
    for index, width in enumerate((16, 16, 32, 32, 48, 48, 64, 64)):
        if index in (0, 2, 4):
            x = net.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2])
        x = net.node("Relu", net.conv(x, ins, width, 1, gain=1.4))
        parts = [net.node("Relu", net.conv(x, width, 4 * width, n, gain=1.4)) for n in (1, 3)]
        x, ins = net.node("Concat", *parts, axis=1), 8 * width
    x = net.node("Relu", net.conv(x, ins, 1000, 1))
    y = net.node("Flatten", net.node("GlobalAveragePool", x))
    return net.saved(y, Path(folder, "squeezenet.onnx"))


def efficientnet_b0(folder):
    net = Builder()

    def swish(x):
        return net.node("Mul", x, net.node("Sigmoid", x))

    x, ins = swish(net.conv("image", 3, 32, 3, 2)), 32
    stages = [(1, 16, 1, 1, 3), (6, 24, 2, 2, 3), (6, 40, 2, 2, 5), (6, 80, 3, 2, 3)]
    stages += [(6, 112, 3, 1, 5), (6, 192, 4, 2, 5), (6, 320, 1, 1, 3)]
    for expansion, outs, count, first_stride, window in stages:
        for index in range(count):
            wide, stride = ins * expansion, 1 if index else first_stride
            y = swish(net.conv(x, ins, wide, 1, gain=1.4)) if expansion > 1 else x
            y = swish(net.conv(y, wide, wide, window, stride, wide, gain=1.4))
            gate = swish(net.conv(net.node("GlobalAveragePool", y), wide, ins // 4, 1))
            y = net.node("Mul", y, net.node("Sigmoid", net.conv(gate, ins // 4, wide, 1)))
            y = net.conv(y, wide, outs, 1, gain=2)
            x, ins = net.node("Add", x, y) if index else y, outs
    return net.classifier(swish(net.conv(x, ins, 1280, 1)), 1280, Path(folder, "efficientnet.onnx"))


def darknet(folder):
    """The backbone of the tiny YOLOs."""
    net, x, ins = Builder(), "image", 3
    for outs in (16, 32, 64, 128, 256, 512, 1024):
        x, ins = net.node("LeakyRelu", net.conv(x, ins, outs, 3), alpha=0.1), outs
        if outs < 512:
            x = net.node("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])
    return net.classifier(x, ins, Path(folder, "darknet.onnx"))


def tiny_cnn(folder):
    net = Builder()
    x = net.node("Relu", net.conv("image", 3, 16, 3))
    return net.classifier(x, 16, Path(folder, "tiny.onnx"), takes=(1, 3, 8, 8))


def encoder(folder, layers=6, tokens=128, heads=12):
    """A transformer's layers at MiniLM's sizes, with random weights and no embedding."""
    net, x, head = Builder(), "image", 32
    width = heads * head

    def linear(x, ins, outs):
        drawn = net.random.standard_normal((ins, outs)) / ins**0.5
        y = net.node("MatMul", x, net.weight("", drawn))
        return net.node("Add", y, net.weight("", drawn[0]))

    def by_head(x, order):
        y = net.node("Reshape", linear(x, width, width), net.integers([1, tokens, heads, head]))
        return net.node("Transpose", y, perm=order)

    def added_and_normed(x, y):
        scale, shift = (net.weight("", n + net.random.uniform(-0.2, 0.2, width)) for n in (1, 0))
        return net.node("LayerNormalization", net.node("Add", x, y), scale, shift)

    for _ in range(layers):
        scores = net.node("MatMul", by_head(x, [0, 2, 1, 3]), by_head(x, [0, 2, 3, 1]))
        shares = net.node("Softmax", net.node("Mul", scores, net.weight("", head**-0.5)))
        y = net.node("MatMul", shares, by_head(x, [0, 2, 1, 3]))
        y = net.node("Transpose", y, perm=[0, 2, 1, 3])
        y = net.node("Reshape", y, net.integers([1, tokens, width]))
        x = added_and_normed(x, linear(y, width, width))
        y = linear(x, width, 4 * width)
        erf = net.node("Erf", net.node("Mul", y, net.weight("", 0.5**0.5)))
        y = net.node("Mul", y, net.node("Add", erf, net.weight("", 1)))
        x = added_and_normed(x, linear(net.node("Mul", y, net.weight("", 0.5)), 4 * width, width))
    shape = (1, tokens, width)
    return net.saved(x, Path(folder, "encoder.onnx"), shape, shape)
