"""ONNX Runtime's fused transformer operators, each spelled out in standard ones."""

import math
from typing import Any

import numpy as np
from tvm import relax, tirx
from tvm.relax import op

from schedlib.base.errors import SchedlibError
from schedlib.frontends.extents import is_fixed
from schedlib.frontends.onnx.node import Node, converts, microsoft


def _refuse(node: Node, **inputs: int) -> None:
    if names := [name for name, position in inputs.items() if node.has(position)]:
        raise SchedlibError(f"its input {names[0]!r} is not supported")


def _sum(node: Node, *terms: Any) -> Any:
    total, *others = (term for term in terms if term is not None)
    for term in others:
        total = node.apply("Add", total, term)
    return total


@converts("SimplifiedLayerNormalization")  # ONNX Runtime takes it in the standard's domain.
def _simplified_layer_norm(node: Node) -> Any:
    node.choice("stash_type", 1)
    settings = {"axis": node.get("axis", -1), "epsilon": node.get("epsilon", 1e-5)}
    return node.apply("RMSNormalization", *node.values, **settings)


@microsoft("SkipLayerNormalization SkipSimplifiedLayerNormalization")
def _skip_norm(node: Node) -> Any:
    if node.wants(1, 2):
        raise SchedlibError("its outputs for training are not supported")
    is_rms = "Simplified" in node.proto.op_type
    kind, affine = ("RMS", [node[2]]) if is_rms else ("Layer", [node[2], node[3]])
    total, epsilon = _sum(node, node[0], node[1], node[2 + len(affine)]), node.get("epsilon", 1e-12)
    return [node.apply(f"{kind}Normalization", total, *affine, epsilon=epsilon), None, None, total]


@microsoft("EmbedLayerNormalization")
def _embed_layer_norm(node: Node) -> Any:
    node.require(2, 3)
    batch, length = node.shape()
    node.get("mask_index_type")  # The lengths are given whenever something reads them.
    if node.has(8):
        places = node[8]
    else:
        node.extents.assume_at_most(length, node.shape(3)[0])
        places = node.compute([1, length], lambda index: index[1])
    lookups = [(node[2], node[0]), (node[3], places), (node[4], node[1])][: 2 + node.has(1)]
    total = _sum(node, *(node(op.take(*pair, axis=0)) for pair in lookups))
    epsilon = node.get("epsilon", 1e-12)
    lengths = op.sum(node[7], 1) if node.has(7) else op.zeros(relax.ShapeExpr([batch]), "int32")
    normal = node.apply("LayerNormalization", total, node[5], node[6], epsilon=epsilon)
    return [normal, lengths, total]


@microsoft("Gelu")
def _gelu(node: Node) -> Any:
    return op.nn.gelu(node[0])


@microsoft("QuickGelu")
def _quick_gelu(node: Node) -> Any:
    return node[0] * op.sigmoid(node[0] * node.number(node.get("alpha", 1.702)))


@microsoft("FusedMatMul")
def _fused_matmul(node: Node) -> Any:
    operands = node.tensors()
    for position, name in enumerate(("transA", "transB")):
        node.choice(name.replace("trans", "transBatch"), 0)
        if node.get(name, 0) and (rank := len(node.shape(position))) > 1:
            order = [*range(rank - 2), rank - 1, rank - 2]
            operands[position] = op.permute_dims(operands[position], order)
    return node.apply("MatMul", *operands) * node.number(node.get("alpha", 1))


@microsoft("RotaryEmbedding")
def _rotary_embedding(node: Node) -> Any:
    node.choice("scale", 1.0)
    node.choice("is_packed_batching", 0)
    shape, places = node.shape(), node[1]
    if len(node.shape(1)) < 2:  # Only the first position is given.
        first = node.reshape(places, [])
        places = node.compute([shape[0], shape[-2]], lambda i, start: start() + i[1], first)
    heads = node.get("num_heads") or (
        shape[1] if len(shape) == 4 else shape[2] // node.shape(2)[1] // 2
    )
    settings = {name: node.get(name, 0) for name in ("interleaved", "rotary_embedding_dim")}
    return node.apply(
        "RotaryEmbedding", node[0], node[2], node[3], places, num_heads=heads, **settings
    )


def _by_head(node: Node, tokens: Any, heads: int) -> Any:
    """[batch, length, width] as [batch, heads, length, depth]."""
    if len(shape := node.shape_of(tokens)) != 3:
        raise SchedlibError("packed or transposed queries, keys and values are not supported")
    return op.permute_dims(
        node.reshape(tokens, [*shape[:2], heads, shape[2] // heads]), [0, 2, 1, 3]
    )


def _key_mask(node: Node, position: int, batch: Any, keys: Any) -> Any:
    """What a padding mask adds to the scores. It holds ones and zeros, or else lengths."""
    filler, shape = node.number(node.get("mask_filter_value", -10000.0)), node.shape(position)
    if len(shape) == 1:
        node.extents.assume_equal(shape[0], batch)
        is_seen = node.compute([batch, 1, 1, keys], lambda i, n: i[3] < n(i[0]), node[position])
    elif len(shape) < 4:
        axes = [1, 2][: 4 - len(shape)]
        is_seen = op.greater(
            op.expand_dims(node[position], axes), node.number(0, node.dtype(position))
        )
    else:
        raise SchedlibError("a mask of four dimensions is not supported")
    return op.where(is_seen, node.number(0), filler)


def _attend(node: Node, query: Any, key: Any, value: Any, mask: int, bias: int) -> Any:
    """The operands are by head. `mask` and `bias` are positions of inputs."""
    (batch, heads, queries, depth), keys = node.shape_of(query), node.shape_of(key)[2]
    scale = node.number(node.get("scale") or 1 / math.sqrt(depth))
    scores = node.apply("MatMul", query, op.permute_dims(key, [0, 1, 3, 2])) * scale
    node.get("mask_filter_value")
    scores = _sum(
        node, scores, node[bias], _key_mask(node, mask, batch, keys) if node.has(mask) else None
    )
    if node.get("unidirectional", 0):
        # Of more keys than the past and the queries, runtimes disagree on which are hidden.
        node.extents.assume_equal(keys, queries + (node.shape(6)[2] if node.has(6) else 0))
        is_seen = node.compute(
            [queries, keys], lambda i, past: tirx.LE(i[1], i[0] + past[0]), [keys - queries]
        )
        scores = op.where(is_seen, scores, node.number(np.finfo(node.dtype()).min))
    mixed = node.apply("MatMul", op.nn.softmax(scores), value)
    width = heads * node.shape_of(value)[3]
    return node.reshape(op.permute_dims(mixed, [0, 2, 1, 3]), [batch, queries, width])


@microsoft("Attention")
def _attention(node: Node) -> Any:
    _refuse(node, past=4, past_sequence_length=6)
    plain = set(node.attributes) <= {"num_heads", "mask_filter_value", "qkv_hidden_sizes"}
    is_masked_alike = not node.has(3) or (node.has(5) and node.shape()[0] == 1 < len(node.shape(3)))
    if plain and is_masked_alike and is_fixed(node.shape()) and not node.wants(1):
        return node.stock()  # It fails on a lone mask, and broadcasts one wrongly over a batch.
    for name in ("do_rotary", "past_present_share_buffer"):
        node.choice(name, 0)
    widths = node.get("qkv_hidden_sizes") or [node.shape(1)[1] // 3] * 3
    cuts, heads = [widths[0], widths[0] + widths[1]], node.count("num_heads")
    weights = node.builder.emit(op.split(node[1], cuts, axis=1))
    biases = node.builder.emit(op.split(node[2], cuts)) if node.has(2) else [None] * 3
    tokens = (_sum(node, node.apply("MatMul", node[0], weights[i]), biases[i]) for i in range(3))
    query, key, value = (_by_head(node, x, heads) for x in tokens)
    return _attend(node, query, key, value, mask=3, bias=5)


@microsoft("MultiHeadAttention")
def _multi_head_attention(node: Node) -> Any:
    _refuse(node, past_sequence_length=8, cache_indirection=9)
    if not (node.has(1) and node.has(2)):
        raise SchedlibError("packed queries, keys and values are not supported")
    tokens, width = [node[i] for i in range(3)], node.shape()[-1]
    if node.has(3):
        biases = node.builder.emit(op.split(node[3], [width, 2 * width]))
        tokens = [_sum(node, x, biases[i]) for i, x in enumerate(tokens)]
    query, key, value = (_by_head(node, x, node.count("num_heads")) for x in tokens)
    if node.has(6):
        key, value = (node.apply("Concat", node[p], x, axis=2) for p, x in ((6, key), (7, value)))
    return [_attend(node, query, key, value, mask=4, bias=5), key, value]


microsoft("BiasGelu FastGelu MatMulInteger16")(Node.stock)
