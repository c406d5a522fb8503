"""Mends for what TVM's build gets wrong or makes slow. Each could go when TVM changes."""
