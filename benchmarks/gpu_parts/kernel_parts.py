"""The parts on matrix products. Kernels are built on every core, and then timed one at a time."""

from dataclasses import dataclass, field, replace
from itertools import chain, product, zip_longest

from gpu_parts import kernels, peers
from gpu_parts.log import FAULTS
from schedlib.target.gpu import HOPPER

WORK = [
    ("float32", "fma"),
    ("int8", "dp4a"),
    *product(("int8", "float16", "bfloat16"), ("mma", "wgmma")),
]
_SECONDS_AFTER_TUNING = 22  # to start a process, and to load, build, check and time the winner
_FAULTS_OF_A_PEER = 3  # in a row, before it is given up. Each costs an import of PyTorch.


@dataclass(frozen=True)
class Kernel:
    product: kernels.Product
    instruction: str
    pinned: dict = field(default_factory=dict, hash=False)

    @property
    def label(self):
        name = f"{self.product.dtype} {self.instruction} {'×'.join(map(str, self.product.shape))}"
        return {"name": name} | ({"pinned": self.pinned} if self.pinned else {})


def check(run):
    _right_defaults(run, run.sizes.shapes)


def time(run):
    defaults = _right_defaults(run, run.sizes.shapes)
    libraries = {kernel.product: {} for kernel in _defaults(run, run.sizes.shapes)}
    (worker,) = run.pool(1).workers
    for kernel, row in defaults.items():
        arguments = kernel.product, row["library"], run.sizes
        timed = run.record(run.attempt(worker, kernel.label, kernels.measure, *arguments))
        if timed["status"] == "ok":
            libraries[kernel.product][timed["name"]] = row["library"]
    for peer in peers.PEERS:
        _beside(run, worker, peer, {p: x for p, x in libraries.items() if peers.takes(peer, p)})


def sweep(run):
    """In batches that take a few of each kernel's neighbours, so that a deadline cuts all alike."""
    defaults = _right_defaults(run, run.sizes.shapes[:1])
    each = [
        [replace(kernel, pinned=x) for x in neighbours(row["knobs"])[: run.sizes.neighbours]]
        for kernel, row in defaults.items()
    ]
    waiting = [*filter(None, chain(*zip_longest(*each)))]
    pool, size = run.pool(len(waiting)), 2 * run.cores

    def prepare(worker, kernel):
        row = _built_and_checked(run, worker, kernel)
        return kernel, row if row["status"] == "ok" else run.record(row)

    for start in range(0, len(waiting), size):
        batch = dict(pool.map(prepare, waiting[start : start + size]))
        _settle(pool)
        for kernel, row in batch.items():
            if row["status"] == "ok":
                default = defaults[replace(kernel, pinned={})]
                run.record(_timed(run, pool.workers[0], kernel, row, default))


def tune(run):
    """The winner is loaded in another process, and checked and timed as the defaults are."""
    kernel = _defaults(run, run.sizes.shapes)[0]
    default = _right(run, [kernel]).get(kernel, {})
    where = kernel.product, run.target, run.log.folder / "work_dir"
    tuner, loader = (run.pool(1).workers[0] for _ in range(2))
    tuner.wait_until_ready()
    left = run.budget.seconds_left
    budget = max(left - _SECONDS_AFTER_TUNING, left / 2), run.sizes.trials
    run.record(run.attempt(tuner, {"name": "tune"}, kernels.tune, *where, *budget, timeout=left))
    tuner.stop()
    row = run.attempt(loader, {"name": "load_tuning"}, kernels.load_tuning, *where)
    if row["status"] == "ok":
        row = run.attempt(loader, row, kernels.check, kernel.product, row["library"])
    run.record(_timed(run, loader, kernel, row, default) if row["status"] == "ok" else row)


def neighbours(knobs):
    """Other tiles, and the same tile with one other knob halved, doubled or switched."""
    tile = {name: knobs[name] for name in ("block_m", "block_n")}
    tiles = [(m, n) for m, n in product((128, 256, 64), repeat=2) if 64 * 64 < m * n < 256 * 256]
    found = [other for m, n in tiles if (other := {"block_m": m, "block_n": n}) != tile]
    for name in sorted(knobs.keys() - {"instruction", *tile}, key=lambda x: (x != "stages", x)):
        value = knobs[name]
        others = {value - 1, value + 1} if name == "stages" else {value // 2, value * 2}
        others = [not value] if isinstance(value, bool) else sorted(others - {0})
        found += [tile | {name: other} for other in others]
    return found


def _defaults(run, shapes):
    return [
        Kernel(kernels.Product(dtype, shape, run.scratch), instruction)
        for shape in shapes
        for dtype, instruction in WORK
        if instruction != "wgmma" or run.target.endswith(HOPPER)
    ]


def _right_defaults(run, shapes):
    return _right(run, _defaults(run, shapes))


def _right(run, defaults):
    """The rows of those that are right. Each is checked once in a run, in a process of its own."""

    def alone(worker, kernel):
        run.checked[kernel] = run.record(_built_and_checked(run, worker, kernel))
        worker.stop()

    if unchecked := [kernel for kernel in defaults if kernel not in run.checked]:
        list(run.pool(len(unchecked)).map(alone, unchecked))
    return {k: run.checked[k] for k in defaults if run.checked[k]["status"] == "ok"}


def _built_and_checked(run, worker, kernel):
    knobs = {"instruction": kernel.instruction, **kernel.pinned}
    arguments, timeout = (kernel.product, run.target, knobs), 2 * run.sizes.patience
    row = run.attempt(worker, kernel.label, kernels.build, *arguments, timeout=timeout)
    if row["status"] != "ok":
        return row
    return run.attempt(worker, row, kernels.check, kernel.product, row["library"])


def _timed(run, worker, kernel, row, default):
    arguments = kernel.product, row["library"], run.sizes, default.get("library")
    return run.attempt(worker, row, kernels.measure, *arguments)


def _settle(pool):
    """Nothing is timed while a worker starts."""
    for worker in pool.workers:
        worker.wait_until_ready()


def _beside(run, worker, peer, libraries):
    """`libraries` holds ours by product and name. A peer is timed even where we have none."""

    def label(product):
        return {"name": f"{product.dtype} {'×'.join(map(str, product.shape))}", "peer": peer}

    def compile_ahead(worker, product):
        row = run.attempt(worker, label(product), peers.check, peer, product, run.sizes)
        return product, row if row["status"] == "ok" else run.record(row)

    if peer == "Triton":
        with run.pool(len(libraries)) as pool:
            rows = dict(pool.map(compile_ahead, libraries))
        libraries = {p: ours for p, ours in libraries.items() if rows[p]["status"] == "ok"}
    faults = 0
    for each, ours in libraries.items():
        if faults == _FAULTS_OF_A_PEER:
            run.record(label(each) | {"status": "skipped", "why": "it keeps failing"})
            continue
        row = run.attempt(worker, label(each), peers.compare, peer, each, run.sizes, ours)
        faults = faults + 1 if row["status"] in FAULTS else 0
        figures = row.pop("figures", {})
        for found in [row | {"name": name} | x for name, x in figures.items()] or [row]:
            run.record(found)
