CONVERTERS = {}
simplified_layer_norm = None
