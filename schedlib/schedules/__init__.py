"""The transformations. Each takes its choices as arguments; `rules` makes them."""
