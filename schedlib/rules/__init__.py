"""Which schedule fits which function, with which defaults, or why none does."""
