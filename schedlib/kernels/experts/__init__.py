"""Products whose weights are chosen by an index, as in a mixture of experts."""
