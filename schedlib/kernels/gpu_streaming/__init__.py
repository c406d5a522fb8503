"""All but matrix products on a GPU."""
