"""`GroupQueryAttention`, as ONNX Runtime's exports of language models have it."""

import math
from typing import Any

import numpy as np
from tvm import tirx
from tvm.relax import op

from schedlib.base.errors import SchedlibError
from schedlib.frontends.emitter import dims
from schedlib.frontends.extents import Extent, expression
from schedlib.frontends.onnx.node import Node, microsoft
from schedlib.frontends.operators.indexing import part, spans

_PAST, _LAST_KEY, _TOTAL, _COSINES, _SINES, _POSITIONS, _BIAS = 3, 5, 6, 7, 8, 9, 10


@microsoft("GroupQueryAttention")
def _group_query_attention(node: Node) -> Any:
    node.require(_LAST_KEY, _TOTAL)
    if any(map(node.has, range(_BIAS + 1, len(node.values)))):
        raise SchedlibError("sinks and quantized caches are not supported")
    query, key, value = _by_head(node)
    (batch, _, tokens, _), total = dims(query), node.sizes("total_sequence_length", _TOTAL)[0]
    node.extents.assume_at_most(tokens, total)

    def earlier(at: list[Any], last: Any, sizes: list[Any]) -> Any:
        """A first prompt is padded at its end, and so has nothing before it."""
        count = last(at[0]).astype("int64") + 1 - sizes[0]
        return tirx.Select(sizes[0] == sizes[1], expression(0), tirx.max(count, expression(0)))

    last = node.reshape(node[_LAST_KEY], [batch])
    starts = node.compute([batch], earlier, last, [tokens, total])
    is_interleaved = node.get("rotary_interleaved", 0)
    if node.get("do_rotary", 0):
        node.require(_COSINES, _SINES)
        places = node.compute([batch, tokens], lambda at, start: start(at[0]) + at[1], starts)
        tables = node[_COSINES], node[_SINES], node[_POSITIONS] if node.has(_POSITIONS) else places
        turned = {
            "interleaved": is_interleaved,
            "rotary_embedding_dim": 2 * node.shape(_COSINES)[1],
        }
        query, key = (node.apply("RotaryEmbedding", x, *tables, **turned) for x in (query, key))
    keys, values = (
        _appended(node, _PAST + i, x, starts, total) for i, x in enumerate((key, value))
    )
    return [_attended(node, query, keys, values, starts), keys, values]


def _by_head(node: Node) -> list[Any]:
    """Queries, keys and values as [batch, heads, tokens, depth]. One input may hold all three."""
    heads, (batch, tokens, width) = node.count("kv_num_heads"), node.shape()
    counts, parts = [node.count("num_heads"), heads, heads], node.tensors()[:3]
    depth = width // (counts[0] if node.has(1) else sum(counts))
    if not node.has(1):
        parts = [part(node, node[0], 2, *span) for span in spans([n * depth for n in counts])]
    split = (node.reshape(x, [batch, tokens, n, depth]) for x, n in zip(parts, counts, strict=True))
    return [node(op.permute_dims(x, [0, 2, 1, 3])) for x in split]


def _appended(node: Node, position: int, new: Any, starts: Any, total: Extent) -> Any:
    """Each sequence's entries follow its own past. A cache that has room keeps its length."""
    batch, heads, _, depth = dims(new)
    room = node.shape(position)[2] if node.has(position) else 0
    length = node.extents.simplify(tirx.max(expression(total), expression(room)))
    length = node.extents.named([length])[0] if node.is_from_data(_TOTAL) else length

    def element(at: list[Any], new: Any, starts: Any, *past: Any) -> Any:
        b, h, j, d = at
        own, zero = j - starts(b), tirx.const(0, new.dtype)
        is_old = past and tirx.And(own < 0, j < past[0].shape[2])
        other = tirx.if_then_else(is_old, past[0](*at), zero) if past else zero
        return tirx.if_then_else(tirx.all(own >= 0, own < new.shape[2]), new(b, h, own, d), other)

    past = [node[position]] if node.has(position) else []
    return node.compute([batch, heads, length, depth], element, new, starts, *past, name="present")


def _attended(node: Node, query: Any, keys: Any, values: Any, starts: Any) -> Any:
    (batch, heads, tokens, depth), (_, groups, length, _) = dims(query), dims(keys)
    window, cap = node.get("local_window_size", -1), node.get("softcap", 0.0)

    def shared(x: Any) -> Any:
        shape, size = [batch, heads, length, depth], heads // groups
        return node.widened(node.compute(shape, lambda i, x: x(i[0], i[1] // size, *i[2:]), x))

    def masked(at: list[Any], scores: Any, starts: Any) -> Any:
        age = starts(at[0]) + at[2] - at[3]
        is_seen = tirx.And(age >= 0, age < window) if window > 0 else age >= 0
        return tirx.Select(is_seen, scores(*at), tirx.const(-np.inf, scores.dtype))

    scores = op.matmul(node.widened(query), op.permute_dims(shared(keys), [0, 1, 3, 2]))
    dtype = str(node(scores).ty.dtype)
    scores *= node.number(node.get("scale") or 1 / math.sqrt(depth), dtype)
    if cap:
        scores = op.tanh(scores / node.number(cap, dtype)) * node.number(cap, dtype)
    if node.has(_BIAS):
        scores = node.apply("Add", scores, node.widened(node[_BIAS]))
    weights = op.nn.softmax(node.compute(dims(node(scores)), masked, scores, starts, name="mask"))
    mixed = op.permute_dims(op.matmul(weights, shared(values)), [0, 2, 1, 3])
    return node.cast(node.reshape(mixed, [batch, tokens, heads * depth]), node.dtype())
