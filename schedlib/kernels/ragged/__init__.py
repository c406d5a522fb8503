"""Sums whose bounds come from data: embedding bags, CSR products and segment sums."""
