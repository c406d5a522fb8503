"""The last steps of a GPU's matrix product."""
