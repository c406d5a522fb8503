"""Running a compiled model safely."""
