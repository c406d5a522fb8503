"""What is bound by memory on a CPU: the stages of a row, and elementwise stages."""
