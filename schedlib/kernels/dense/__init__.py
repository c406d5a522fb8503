"""Every reduction that can be seen as a matrix product, on a CPU: convolutions and pools too."""
