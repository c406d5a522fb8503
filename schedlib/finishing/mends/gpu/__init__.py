"""Mends for TVM's GPU builds."""
