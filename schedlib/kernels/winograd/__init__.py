"""3×3 convolutions in Winograd's form on a CPU."""
