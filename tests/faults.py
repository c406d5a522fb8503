"""Schedules that misbehave, built from intrinsics that do not do what they describe."""

from tvm import te, tirx
from tvm.s_tir import TensorIntrin
from tvm.script import tirx as T

SIZE = 64


def doubler():
    a = te.placeholder((SIZE,), name="A")
    return te.create_prim_func([a, te.compute((SIZE,), lambda i: a[i] * 2, "B")])


@T.prim_func(s_tir=True)
def description(a: T.Buffer((SIZE,), "float32"), b: T.Buffer((SIZE,), "float32")):
    with T.sblock("root"):
        T.reads(a[0:SIZE])
        T.writes(b[0:SIZE])
        for i in range(SIZE):
            with T.sblock("B"):
                v = T.axis.remap("S", [i])
                b[v] = a[v] * T.float32(2)


def _implementation(body):
    root = description.body.block
    block = type(root)([], root.reads, root.writes, "root", body)
    return description.with_body(type(description.body)([], True, block))


def _call(dtype, name, *arguments):
    return tirx.Evaluate(tirx.call_extern(dtype, name, *arguments))


_a, _b = description.params
FAULTS = {
    "wrong": tirx.BufferStore(_b, _a[0] * 2, [0]),
    "crash": _call("void", "abort"),
    "hang": _call("int32", "pause"),
    "memory": _call("int32", "raise", 9),  # What the kernel does when memory runs out.
    "build": _call("void", "llvm.no.such.intrinsic"),
}
for _name, _body in FAULTS.items():
    TensorIntrin.register(f"test.{_name}", description, _implementation(_body), override=True)


def faulty(*behaviours):
    def schedule(sch, knobs):
        (loop,) = sch.get_loops(sch.get_sblock("B"))
        if (behaviour := knobs.choice("behaviour", behaviours)) in FAULTS:
            sch.tensorize(loop, f"test.{behaviour}")
        else:
            sch.split(loop, [None, 2])

    return schedule
