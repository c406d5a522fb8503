"""The parts on whole models: one on the GPU beside TVM's dlight, and two on the host's cores."""

from concurrent.futures import ThreadPoolExecutor

from gpu_parts import models

DLIGHTS = ("dlight", "prepared dlight")
CORES = (1, 4, 16)


def on_the_gpu(run):
    """dlight builds meanwhile on other cores, so that our figure does not wait for it."""
    name, (worker,) = run.sizes.models[0], run.pool(1).workers
    label, builders = {"name": name}, run.pool(len(DLIGHTS))
    made = run.attempt(worker, label, models.make, name, run.scratch)
    if made["status"] != "ok":
        run.record(made)
        return

    def build(worker, version):
        own = label | ({"peer": version} if version in DLIGHTS else {})
        arguments = made["path"], run.target, version
        return run.attempt(worker, own, models.build, *arguments, timeout=run.budget.seconds)

    with ThreadPoolExecutor(1) as background:
        theirs = background.submit(lambda: [*builders.map(build, DLIGHTS)])
        if (ours := build(worker, "schedlib"))["status"] == "ok":
            arguments = made["path"], ours["library"], run.sizes
            ours = run.attempt(worker, label, models.alone, *arguments)
        if run.record(ours)["status"] != "ok":
            builders.close()
            return
    for row in theirs.result():
        if row["status"] == "ok":
            row = run.attempt(worker, row, models.beside, *arguments, row["peer"], row["library"])
        run.record(row)


def on_cores(run):
    counts = [count for count in CORES if count <= run.cores]
    for count in sorted(set(CORES) - set(counts)):
        run.record({"name": f"{count} cores", "status": "missing", "why": f"it has {run.cores}"})
    pool = run.pool(len(run.sizes.models) * len(counts))

    def make(worker, name):
        return run.attempt(worker, {"name": name}, models.make, name, run.scratch)

    def build(worker, job):
        made, count = job
        if made["status"] != "ok":
            return made
        label = made | {"name": f"{made['name']} on {count:2} cores", "cores": count}
        arguments = made["path"], f"llvm -num-cores={count}"
        return run.attempt(worker, label, models.build, *arguments, timeout=run.budget.seconds)

    jobs = [(made, count) for made in pool.map(make, run.sizes.models) for count in counts]
    built = sorted(pool.map(build, jobs), key=lambda row: row["name"])
    pool.close()
    # A process for each, since a pool of threads cannot grow. All start before any is timed.
    workers = [run.pool(1).workers[0] for _ in built]
    for worker in workers:
        worker.wait_until_ready()
    for worker, row in zip(workers, built, strict=True):
        if row["status"] == "ok":
            arguments = row["path"], row["library"], run.sizes, row["cores"]
            row = run.attempt(worker, row, models.on_threads, *arguments)
        run.record(row)
        worker.stop()
