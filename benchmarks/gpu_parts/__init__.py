"""The parts of benchmarks/gpu.py. Only workers touch the GPU, so that no fault ends the run."""
