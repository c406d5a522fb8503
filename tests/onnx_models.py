"""Small ONNX models for tests."""

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization
from support import assert_close

import schedlib


class Net:
    def __init__(self, *shape):
        self.shape, self.nodes, self.weights = shape, [], []
        self.random = np.random.default_rng(0)

    def __call__(self, operator, *inputs, **attributes):
        names = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        self.nodes.append(helper.make_node(operator, names, [f"v{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def _constant(self, values):
        array = np.asarray(values)
        array = array.astype("float32") if array.dtype.kind == "f" else array
        self.weights.append(numpy_helper.from_array(array, f"w{len(self.weights)}"))
        return self.weights[-1].name

    def weight(self, *shape):
        return self.random.standard_normal(shape) / np.prod(shape[1:]) ** 0.5

    def norm(self, x, channels):
        return self("BatchNormalization", x, *self.random.uniform(0.5, 1.5, (4, channels)))

    def model(self, *outputs):
        inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, self.shape)]
        results = [helper.make_tensor_value_info(y, TensorProto.FLOAT, None) for y in outputs]
        graph = helper.make_graph(self.nodes, "test", inputs, results, self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def cnn(batch=1):
    n = Net(batch, 3, 20, 18)
    x = n("Relu", n.norm(n("Conv", "x", n.weight(24, 3, 3, 3), n.weight(24), pads=[1] * 4), 24))
    x = n("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2])
    y = n("Clip", n.norm(n("Conv", x, n.weight(24, 1, 3, 3), pads=[1] * 4, group=24), 24), 0.0, 6.0)
    gate = n("Sigmoid", n("Conv", n("GlobalAveragePool", y), n.weight(24, 24, 1, 1)))
    y = n("Reshape", n("Mul", y, gate), [0, 3, 8, 9, 8])
    y = n("Reshape", n("Transpose", y, perm=[0, 2, 1, 3, 4]), [0, 24, 9, 8])
    y = n("Sum", n.norm(n("Conv", y, n.weight(24, 8, 1, 1), group=3), 24), x)
    y = n("Conv", n.norm(n("Concat", y, x, axis=1), 48), n.weight(70, 48, 3, 3), strides=[2, 2])
    y = n("Flatten", n("AveragePool", y, kernel_shape=[2, 2]))
    return n.model(n("Gemm", y, n.weight(10, 420), n.weight(10), transB=1))


def transformer(length=19):
    n = Net(2, length, 48)

    def heads(order):
        projected = n("Add", n("MatMul", "x", n.weight(48, 48)), n.weight(48))
        return n("Transpose", n("Reshape", projected, [2, -1, 4, 12]), perm=order)

    scores = n("Div", n("MatMul", heads([0, 2, 1, 3]), heads([0, 2, 3, 1])), 12**0.5)
    mixed = n("MatMul", n("Softmax", scores, axis=-1), heads([0, 2, 1, 3]))
    x = n("Add", n("Reshape", n("Transpose", mixed, perm=[0, 2, 1, 3]), [2, -1, 48]), "x")
    centred = n("Sub", x, n("ReduceMean", x, axes=[-1]))
    spread = n("Sqrt", n("Add", n("ReduceMean", n("Pow", centred, 2.0), axes=[-1]), 1e-5))
    x = n("MatMul", n("Div", centred, spread), n.weight(48, 100))
    x = n("Mul", x, n("Add", n("Erf", x), 1.0))
    return n.model(n("LayerNormalization", x, n.weight(100), n.weight(100)))


def reference(model, x):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})


def one_node(operator, x, *constants, domain="", opset=21, **attributes):
    names = ["" if c is None else f"c{i}" for i, c in enumerate(constants)]
    weights = [numpy_helper.from_array(np.asarray(c), n) for n, c in zip(names, constants) if n]
    node = helper.make_node(operator, ["x", *names], ["y"], domain=domain, **attributes)
    given = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
    graph = helper.make_graph(
        [node], "g", [given], [helper.make_empty_tensor_value_info("y")], weights
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def peer(model, x):
    """Unoptimized, since its fused kernels saturate on CPUs without VNNI."""
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), settings).run(None, {"x": x})[0]


def residual_network():
    n = Net(1, 3, 14, 12)
    x = n("Relu", n("Conv", "x", n.weight(16, 3, 3, 3), n.weight(16), pads=[1] * 4))
    x = n("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])
    y = n("Conv", x, n.weight(16, 1, 3, 3), n.weight(16), pads=[1] * 4, group=16)
    y = n("Add", n("Conv", y, n.weight(16, 16, 3, 3), n.weight(16), pads=[1] * 4), x)
    y = n("Concat", y, n("Sigmoid", n("AveragePool", y, kernel_shape=[3, 3], pads=[1] * 4)), axis=1)
    y = n("Flatten", n("GlobalAveragePool", y))
    return n.model(n("Gemm", y, n.weight(10, 32), n.weight(10), transB=1))


def statically_quantized(folder, x, **settings):
    class Reader(quantization.CalibrationDataReader):
        feeds = iter([{"x": x}])

        def get_next(self):
            return next(self.feeds, None)

    onnx.save(residual_network(), folder / "float.onnx")
    quantization.quantize_static(folder / "float.onnx", folder / "q.onnx", Reader(), **settings)
    return onnx.load(folder / "q.onnx")


def normal(*shape, random=np.random.default_rng(0)):  # noqa: B008
    return random.standard_normal(shape, np.float32)


def open_model(nodes, inputs, outputs=("y",), **constants):
    """An input is a shape of floats, or (shape, dtype). An output is a name, or (name, dtype)."""

    def info(name, shape, dtype="float32"):
        return helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape
        )

    graph = helper.make_graph(
        nodes,
        "test",
        [
            info(n, *kind) if isinstance(kind, tuple) else info(n, kind)
            for n, kind in inputs.items()
        ],
        [info(x, None) if isinstance(x, str) else info(x[0], None, x[1]) for x in outputs],
        [numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items()],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def branch(*nodes):
    result = helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, None)
    return helper.make_graph(nodes, "branch", [], [result])


def serves(model, *calls, shapes=None):
    """One library gives ONNX Runtime's results for each list of inputs. It returns that library."""
    session = onnxruntime.InferenceSession(model.SerializeToString())
    ours = schedlib.load(schedlib.compile(schedlib.from_onnx(model, shapes)))
    for inputs in calls:
        feed = dict(zip((given.name for given in model.graph.input), inputs, strict=True))
        for got, wanted in zip(ours.run(feed), session.run(None, feed), strict=True):
            assert got.dtype == wanted.dtype
            assert_close(got, wanted, 1e-4)
    return ours
