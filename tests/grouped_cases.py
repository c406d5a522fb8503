"""Products with weights in groups."""

from tvm import relax

from schedlib.graph.grouped import GroupedWeights, grouped_matmul


def random_weights(rng, depth, columns, bits=4, group=32, has_zeros=True):
    shape = (-(-depth // group), columns)
    codes, zeros = (rng.integers(0, 2**bits, s).astype("uint8") for s in ((depth, columns), shape))
    scales = rng.standard_normal(shape, "float32") / 2**bits
    return GroupedWeights(codes, scales, zeros if has_zeros else None, bits, group)


def model_of(weights, rows, rounds_inputs):
    builder = relax.BlockBuilder()
    x = relax.Var("x", relax.TensorType((rows, len(weights.codes)), "float32"))
    with builder.function("main", [x]):
        with builder.dataflow():
            y = builder.emit_output(grouped_matmul(builder, x, weights, rounds_inputs))
        builder.emit_func_output(y)
    return builder.get()
