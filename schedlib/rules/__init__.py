"""Running the kernels' rules, and users' schedules, on a function."""
