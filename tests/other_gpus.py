"""Running OpenCL source on PoCL or Oclgrind, and WebGPU source on a software driver."""

import os
import pickle
import re
import shutil
import subprocess
import sys
from functools import cache

import numpy as np
import pytest


def run_opencl(kernels, inputs):
    pytest.importorskip("pyopencl")
    return kernels.run(inputs, lambda launch: _launch_opencl(kernels.source, *_fields(launch)))


def find_races(kernels, inputs):
    """(the outputs, what Oclgrind reports of races and of accesses out of bounds)"""
    pytest.importorskip("pyopencl")
    if not shutil.which("oclgrind"):
        pytest.skip("Oclgrind is not installed")
    arrays = kernels.arrays(inputs)
    outputs = [arrays[param] for param in kernels.host.params[len(inputs) :]]
    job = kernels.source, [*map(_fields, kernels.launches_on(arrays))], outputs
    command = ["oclgrind", "--data-races", "--max-errors", "5", sys.executable, __file__]
    done = subprocess.run(command, input=pickle.dumps(job), capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return pickle.loads(done.stdout), done.stderr.decode()


def run_webgpu(kernels, inputs):
    wgpu, device = pytest.importorskip("wgpu"), _webgpu_device()
    parts = re.split(r"(?m)^// Function: (\w+)\n(?=//-+\n// Function)", kernels.source)
    sources, usage = dict(zip(parts[1::2], parts[2::2])), wgpu.BufferUsage

    def execute(launch):
        arrays = [x for x in launch.arguments if isinstance(x, np.ndarray)]
        numbers = [x for x in launch.arguments if not isinstance(x, np.ndarray)]
        held = [(array, usage.STORAGE | usage.COPY_SRC) for array in arrays]
        held.append((np.int32([*numbers, launch.blocks, 0, 0, 0]), usage.UNIFORM))
        buffers = [device.create_buffer_with_data(data=data, usage=use) for data, use in held]
        shader = device.create_shader_module(code=sources[launch.name])
        stage = {"module": shader, "entry_point": launch.name}
        pipeline = device.create_compute_pipeline(layout="auto", compute=stage)
        entries = [{"binding": i, "resource": {"buffer": b}} for i, b in enumerate(buffers)]
        group = device.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries)
        encoder = device.create_command_encoder()
        work = encoder.begin_compute_pass()
        work.set_pipeline(pipeline), work.set_bind_group(0, group)
        work.dispatch_workgroups(launch.blocks), work.end()
        device.queue.submit([encoder.finish()])
        for array, buffer in zip(arrays, buffers):
            array.ravel()[:] = np.frombuffer(device.queue.read_buffer(buffer), array.dtype)

    return kernels.run(inputs, execute)


@cache
def _webgpu_device():
    """With the limits that every browser grants."""
    import wgpu

    if not (adapters := wgpu.gpu.enumerate_adapters_sync()):
        pytest.skip("there is no WebGPU driver")
    limits = {
        "max-compute-workgroup-storage-size": 16384,
        "max-compute-invocations-per-workgroup": 256,
    }
    return adapters[0].request_device_sync(required_limits=limits)


def _fields(launch):
    return launch.name, launch.arguments, launch.blocks, launch.threads


@cache
def _opencl_program(source):
    import pyopencl

    os.environ["PYOPENCL_NO_CACHE"] = "1"
    context = pyopencl.Context(pyopencl.get_platforms()[0].get_devices()[:1])
    return pyopencl.CommandQueue(context), pyopencl.Program(context, source).build("-w")


def _launch_opencl(source, name, arguments, blocks, threads):
    import pyopencl

    queue, program = _opencl_program(source)
    flags = pyopencl.mem_flags.READ_WRITE | pyopencl.mem_flags.COPY_HOST_PTR
    parameters = re.search(rf"{name}\((.*)\)", source)[1].split(", ")
    given = [
        pyopencl.Buffer(queue.context, flags, hostbuf=x)
        if isinstance(x, np.ndarray)
        else (np.int64 if parameter.startswith("long") else np.int32)(x)
        for x, parameter in zip(arguments, parameters, strict=True)
    ]
    pyopencl.Kernel(program, name)(queue, (blocks * threads[0], threads[1]), threads, *given)
    for array, buffer in zip(arguments, given):
        if isinstance(array, np.ndarray):
            pyopencl.enqueue_copy(queue, array, buffer)


if __name__ == "__main__":  # Under Oclgrind, which takes the place of the OpenCL library.
    source, launches, outputs = pickle.load(sys.stdin.buffer)
    for launch in launches:
        _launch_opencl(source, *launch)
    pickle.dump(outputs, sys.stdout.buffer)
