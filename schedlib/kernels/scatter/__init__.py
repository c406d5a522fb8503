"""Stores whose place comes from data, such as scatter-adds."""
