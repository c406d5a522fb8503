"""Operators that TOPI lowers in a form which is inexact, or hard to run fast."""

LEGALIZERS = {}
