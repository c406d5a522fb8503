"""PyTorch, cuBLAS and Triton on the same products, with TF32 off. Called in a worker.

They share no tensor and no graph with TVM, so that neither side can spoil the other's figures.
"""

import os
import sys
import time
from statistics import median

from gpu_parts.kernels import Loaded, in_turns, ratio

_CALLS_IN_A_GRAPH = 10


def _pytorch(torch, a, b, c):
    return [lambda: (a @ b).relu() + c]


def _cublas(torch, a, b, *_):
    """The bare product, with no epilogue. PyTorch gives int8 to cuBLASLt."""
    return [lambda: (torch._int_mm if a.dtype == torch.int8 else torch.mm)(a, b)]


def _triton(torch, *operands):
    from gpu_parts import triton_product

    return triton_product.calls(*operands)


# Each gives its ways to compute a product, of which the fastest counts.
PEERS = {"cuBLAS": _cublas, "PyTorch": _pytorch, "Triton": _triton}


def takes(peer, product):
    """With no epilogue, PyTorch's call is cuBLAS's."""
    return peer != "PyTorch" or product.is_fused


def check(peer, product, sizes):
    """Triton also keeps what this compiles, for `compare`."""
    return _checked(peer, product, sizes)[0]


def compare(peer, product, sizes, libraries):
    """`libraries` are ours, by name. All take turns."""
    verdict, calls = _checked(peer, product, sizes)
    if verdict["status"] != "ok":
        return verdict
    timers = [
        graph_timer(_torch().cuda, call, sizes) if sizes.peers_on == "cuda" else _clock(call)
        for call in calls
    ]
    fastest = min(timers, key=lambda timer: timer())
    ours = [Loaded(product, library).timer(sizes) for library in libraries.values()]
    theirs, *times = in_turns([fastest, *ours], sizes)
    pairs = zip(libraries, times, strict=True)
    figures = {name: {f"against {peer}": ratio(own, theirs)} for name, own in pairs}
    return {f"{peer} µs": 1e6 * median(theirs), "figures": figures}


def graph_timer(cuda, call, sizes):
    """Seconds a call, replayed from a graph so that Python's own time is not in them."""
    stream, graph = cuda.Stream(), cuda.CUDAGraph()
    cuda.synchronize()
    with cuda.stream(stream):
        call()  # cuBLAS makes a workspace for each stream.
    cuda.synchronize()
    with cuda.graph(graph, stream=stream, capture_error_mode="relaxed"):
        for _ in range(_CALLS_IN_A_GRAPH):
            call()

    def seconds(replays):
        start, end = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)
        graph.replay()
        start.record()
        for _ in range(replays):
            graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / replays / _CALLS_IN_A_GRAPH

    replays = max(round(sizes.milliseconds / 1e3 / seconds(1) / _CALLS_IN_A_GRAPH), 1)
    # The graph holds no reference to its operands, and `call` does.
    return lambda _operands=call: seconds(replays)


def _clock(call):
    def seconds():
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    return seconds


def _torch():
    if "torch" in sys.modules and sys.modules["torch"] is None:  # A worker hides it from TVM.
        del sys.modules["torch"]
    import torch

    return torch


def _checked(peer, product, sizes):
    """(the worst verdict, the peer's calls)"""
    os.environ["TRITON_CACHE_DIR"] = str(product.scratch / "triton")
    os.environ["TRITON_INTERPRET"] = str(int(sizes.peers_on == "cpu"))
    torch = _torch()
    if sizes.peers_on == "cuda" and not torch.cuda.is_available():
        return {"status": "missing", "why": f"PyTorch {torch.__version__} sees no GPU"}, []
    torch.set_float32_matmul_precision("highest")
    # By bytes, since PyTorch does not know NumPy's bfloat16.
    a, b, *rest = (
        torch.from_numpy(x.view("uint8")).view(getattr(torch, product.dtype)).to(sizes.peers_on)
        for x in product.inputs
    )
    calls = PEERS[peer](torch, a, b if product.is_fused else b.T, *rest)
    outputs = (call().cpu().double().numpy() for call in calls)
    verdicts = [product.verdict(output, with_epilogue=peer != "cuBLAS") for output in outputs]
    return min(verdicts, key=lambda verdict: verdict["status"] == "ok"), calls
