"""A function built for a GPU, to be run serially from its trace, from its source, or for real."""

from dataclasses import dataclass

import numpy as np
import tvm
from support import HOST, poison, run
from tvm import ir, sym, tirx
from tvm.s_tir.schedule import Trace

from schedlib.analysis.edits import rewrite, substitute
from schedlib.analysis.ir import dtype_of, find
from schedlib.building.whole import build_module
from schedlib.database.records import trace_json
from schedlib.finishing import as_written
from schedlib.finishing.steps.overlap import read_earlier_in_place
from schedlib.rules.recipe import first_fit, new_schedule
from schedlib.rules.registry import find_schedulers


@dataclass
class Launch:
    name: str
    arguments: list  # arrays and integers
    blocks: int
    threads: tuple
    shared_bytes: int


@ir.instrument.pass_instrument
class _Capture:
    def run_after_pass(self, mod, info):
        if info.name.endswith("SplitHostDevice"):
            self.mod = mod


class Kernels:
    """A function's source, and the launches that its host code makes."""

    def __init__(self, mod, target, vector_math=True):
        with tvm.transform.PassContext(instruments=[capture := _Capture()]):
            self.executable = build_module(mod, target, vector_math)
        self.source = "".join(part.inspect_source() for part in self.executable.mod.imports)
        self.target, self.mod, self.host = target, capture.mod, capture.mod["main"]
        names = {var.name_hint for var in capture.mod.get_global_vars()}
        calls = [call for call in find(self.host.body, ir.Call) if call.args]
        self.launches = [
            c for c in calls if isinstance(c.args[0], ir.StringImm) and c.args[0].value in names
        ]

    @property
    def shared_bytes(self):
        return max(launch.shared_bytes for launch in self.launches_on(self.arrays([])))

    def run(self, inputs, execute):
        """The outputs, once `execute` has been given each launch."""
        for launch in self.launches_on(arrays := self.arrays(inputs)):
            execute(launch)
        return [arrays[param] for param in self.host.params[len(inputs) :]]

    def arrays(self, inputs):
        """Every buffer's aligned contents, poisoned unless given, and each symbol's value."""
        values = symbols(self.host, inputs)
        buffers = [*self.host.params, *(a.buffer for a in find(self.host.body, tirx.AllocBuffer))]
        for bind in find(self.host.body, tirx.Bind):
            values[bind.var] = substitute(bind.value, values)
        arrays = {}
        for index, buffer in enumerate(buffers):
            dtype = tvm.DataType(dtype_of(buffer))  # It may be one of vectors.
            shape = [evaluate(n, values) for n in buffer.ty.shape] + [dtype.lanes] * (
                dtype.lanes > 1
            )
            given = inputs[index] if index < len(inputs) else poison(shape, dtype.with_lanes(1))
            arrays[buffer] = _aligned(given)
        for view in find(self.host.body, tirx.DeclBuffer):
            arrays[view.buffer] = arrays[find(view.data, ir.Var)[-1]]
        return values | arrays

    def launches_on(self, arrays):
        values = {var: value for var, value in arrays.items() if isinstance(value, ir.Expr)}

        def argument(x):
            buffers = [var for var in find(x, ir.Var) if tirx.is_buffer_var(var)]
            return arrays[buffers[-1]] if buffers else evaluate(x, values)

        found = []
        for name, *given in (call.args for call in self.launches):
            kernel, given = self.mod[name.value], [*map(argument, given)]
            count, tags = len(kernel.params), map(str, kernel.attrs["tirx.kernel_launch_params"])
            size = dict(zip(tags, given[count:], strict=True)).get
            threads = size("threadIdx.x", 1), size("threadIdx.y", 1)
            shared = size("tirx.use_dyn_shared_memory", 0)
            found.append(Launch(name.value, given[:count], size("blockIdx.x", 1), threads, shared))
        return found


def symbols(func, inputs):
    extents = (pair for p, x in zip(func.params, inputs) for pair in zip(p.ty.shape, x.shape))
    return {n: tirx.const(size, dtype_of(n)) for n, size in extents if isinstance(n, ir.Var)}


def evaluate(expr, values):
    return int(sym.Analyzer().simplify(substitute(expr, values)))


def outputs_of(func, inputs):
    """The (shape, type) of each."""
    values, outputs = symbols(func, inputs), func.params[len(inputs) :]
    return [([evaluate(n, values) for n in p.ty.shape], dtype_of(p)) for p in outputs]


def _aligned(array):
    memory = np.empty(array.nbytes + 256, "uint8")
    copy = memory[-memory.ctypes.data % 256 :][: array.nbytes].view(array.dtype)
    copy[:] = array.ravel()
    return copy.reshape(array.shape)


def run_serially(func, target, knobs, inputs):
    """The schedule's trace on the CPU, with plain loops for threads and no intrinsics."""
    attempt = first_fit(find_schedulers("auto", target, knobs), func, target, knobs)
    steps = Trace([step for step in attempt.sch.trace.insts if step.kind.name != "Tensorize"], {})
    sch = new_schedule(attempt.func)
    if symbols(func, inputs):  # Its index maps name symbols, which JSON cannot.
        steps.apply_to_schedule(sch, remove_postproc=False)
    else:
        Trace.apply_json_to_schedule(trace_json(steps), sch)
    body = rewrite(
        sch.mod["main"].body, tirx.For, lambda f: tirx.For(f.loop_var, f.min, f.extent, 0, f.body)
    )
    scratch = body.block.alloc_buffers
    body = substitute(
        body,
        {
            b: tirx.decl_buffer(b.ty.shape, dtype_of(b))
            for b in scratch
            if "global" not in b.scope()
        },
    )
    serial = as_written(read_earlier_in_place(attempt.func.with_body(body)), HOST)
    return run(tvm.compile(serial, "llvm")["main"], inputs, outputs_of(func, inputs))


def run_on_gpu(kernels, inputs):
    outputs = [poison(*output) for output in outputs_of(kernels.host, inputs)]
    tensors = [tvm.runtime.tensor(array, tvm.cuda()) for array in [*inputs, *outputs]]
    kernels.executable["main"](*tensors)
    return [tensor.numpy() for tensor in tensors[len(inputs) :]]
