"""Scans and recurrences: threads and vectors across the independent axes."""
