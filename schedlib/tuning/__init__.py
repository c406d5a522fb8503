"""Searching a schedule's knobs: propose, build, check, time, store."""
