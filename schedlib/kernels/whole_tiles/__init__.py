"""Products on a matrix unit, whose tiles have fixed shapes: edges are padded, and not peeled."""
