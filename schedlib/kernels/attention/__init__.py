"""Fused attention on a CPU."""
