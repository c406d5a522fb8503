"""What kernels are written with: programs, knobs, rules, shared steps and partitions."""
