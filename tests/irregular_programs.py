"""Random scans, ragged sums, scatters and routed products, each in one of several spellings.

One in TVMScript is made as lines of Python, which give its answer when they are run on NumPy's
arrays. One in TE is made beside its answer. Inputs are small whole numbers, so results are exact.
Rows may be empty, indices repeat, and lengths are skewed.
"""

import itertools
import math
from types import SimpleNamespace

import numpy as np
import tvm
from te_programs import Dim, Value
from tvm import te, tirx, topi
from tvm.script import tirx as T

EXTENTS = [5, 1, 2, 3, 8, 16, 17, 33, 40, 70, 150]
MOST_STEPS = 30_000


class Irregular:
    """It has the fields of `te_programs.Program` that the checks read."""

    has_nans, values = True, []  # The first spares stock TVM, which leaves an empty row unwritten.

    def __init__(self, chance, kind=None):
        self.chance, self.rng = chance, np.random.default_rng(chance.randrange(2**16))
        self.dtype = chance.choice(["float32"] * 4 + ["float64", "int32"])
        self.index = chance.choice(["int32", "int64"])
        self.symbols, self.inputs, self.outputs, self.steps = [], [], [], 1
        self.buffers, self.arrays, self.lines, self.sizes = {}, {}, [], {}
        getattr(self, kind or chance.choice(KINDS))()
        if self.lines:
            self.from_lines()

    # Sizes and data.

    def maybe(self, odds=2):
        return self.chance.randrange(odds) == odds - 1

    def size(self, name, least=1, is_static=False):
        fitting = [n for n in EXTENTS if n >= least and n * self.steps <= MOST_STEPS] or [least]
        self.sizes[name] = size = self.chance.choice(fitting)
        self.steps *= size
        if is_static or not self.maybe(5):
            return size
        self.symbols.append(Dim(tirx.Var(name, "int64"), size))
        return name

    def number(self, extent):
        return eval(str(extent), {}, self.sizes)

    def numbers(self, *shape, low=-3, high=3):
        return self.rng.integers(low, high + 1, [*map(self.number, shape)]).astype(self.dtype)

    def indices(self, bound, *shape):
        """Few of the values are common, so that they repeat and leave others out."""
        draws = self.rng.random([*map(self.number, shape)]) ** self.chance.choice([1, 4, 50])
        return (draws * self.number(bound)).astype(self.index)

    def offsets(self, rows, entries):
        starts = np.sort(self.indices(f"{entries} + 1", f"{rows} + 1"))
        return self.rng.permutation(starts) if self.maybe(6) else starts

    # TVMScript.

    def array(self, role, name, shape, data=None):
        if data is None:
            data = self.numbers(*shape) * (role == "input")
        self.buffers[name], self.arrays[name] = (role, shape), data

    def nest(self, loops, *body, shuffle=True):
        """`loops` maps each variable to its extent. Any order of them must be right."""
        order = self.chance.sample(list(loops), len(loops)) if shuffle else list(loops)
        for var in reversed(order):
            body = [f"for {var} in range({loops[var]}):", *(f"    {line}" for line in body)]
        return list(body)

    def from_lines(self):
        def declared(name):
            shape = "".join(f"{extent}, " for extent in self.buffers[name][1])
            return f"({shape}), '{self.arrays[name].dtype}'"

        def having(role):
            return [name for name in self.buffers if self.buffers[name][0] == role]

        params = [f"{n}: T.Buffer({declared(n)})" for n in having("input") + having("output")]
        head = ["T.func_attr({'tirx.noalias': True})"] * (not self.maybe(6))
        head += [f"{name} = T.alloc_buffer({declared(name)})" for name in having("scratch")]
        body = "".join(f"    {line}\n" for line in head + self.lines)
        source = f"@T.prim_func(s_tir=True)\ndef main({', '.join(params)}):\n{body}"
        names = {"T": T} | {dim.extent.name: dim.extent for dim in self.symbols}
        self.func = tvm.script.from_source(source.replace("ZERO", f"T.{self.dtype}(0)"), names)
        self.inputs = [self.value(self.arrays[name].copy()) for name in having("input")]
        python = {"T": SimpleNamespace(max=max, min=min), "ZERO": 0}
        exec("\n".join(self.lines), python | self.sizes | self.arrays)
        self.outputs = [self.value(self.arrays[name]) for name in having("output")]

    def value(self, data):
        return Value(None, (), str(data.dtype), data.astype("float64"))

    def layout(self, name, role, extents, **data):
        """Declares an array with its axes in any order, or flat. Returns how to index it."""
        order = self.chance.sample(list(extents), len(extents))
        is_flat = self.maybe(6) and all(isinstance(n, int) for n in extents.values())
        shape = [extents[axis] for axis in order]
        values = self.numbers(*shape, **data) * (role == "input")
        self.array(role, name, *(([values.size], values.ravel()) if is_flat else (shape, values)))

        def at(**changes):
            places = [f"({changes.get(axis, axis)})" for axis in order]
            if is_flat:
                return f"{name}[{' + '.join(f'{p} * {math.prod(shape[d + 1 :])}' for d, p in enumerate(places))}]"
            return f"{name}[{', '.join(places)}]"

        return at

    def recurrence(self):
        steps, free = self.size("steps", 2), {"d": self.size("width")}
        free |= {"b": self.size("batch")} if self.maybe() else {}
        state = {"n": self.size("states", is_static=True)} if self.maybe() else {}
        x = self.layout("x", "input", {"t": steps} | free)
        gate = self.layout("gate", "input", free | state, low=-1, high=1)
        has_reader, is_backward = bool(state) or self.maybe(), self.maybe(4)
        role = "scratch" if has_reader and not self.maybe(5) else "output"
        h = self.layout("h", role, {"t": steps} | free | state)
        now = f"{steps} - 1 - t" if is_backward else "t"
        last = f"{now} {'+' if is_backward else '-'} 1"
        rule = self.chance.choice(["{} + {}", "{} * " + gate() + " + {}", "T.max({}, {})"])
        first, later = (
            f"{h(t=now)} = {x(t=now)}",
            f"{h(t=now)} = {rule.format(h(t=last), x(t=now))}",
        )
        if self.maybe():
            step = ["if t == 0:", f"    {first}", "else:", f"    {later}"]
            self.lines += self.nest({"t": steps} | free | state, *step)
        else:
            self.lines += self.nest({"t": "0, 1"} | free | state, first)
            self.lines += self.nest({"t": f"1, {steps}"} | free | state, later)
        if has_reader:
            y = self.layout("y", "output", {"t": steps} | free)
            sums = self.nest(state, f"{y()} = {y()} + {h()} * 2")
            self.lines += self.nest({"t": steps} | free, f"{y()} = {x()}", *sums)

    def running_state(self):
        """The state is declared once, and every row uses it in turn."""
        steps, free = self.size("steps"), {"b": self.size("batch")} if not self.maybe(4) else {}
        states = self.chance.choice([1, 1, 3])
        x, y = (
            self.layout(n, r, {"t": steps} | free) for n, r in (("x", "input"), ("y", "output"))
        )
        self.array("scratch", "s", [states])
        start = self.nest({"n": states}, "s[n] = ZERO")
        step = [f"s[{n}] = s[{n}] + {x()}" for n in range(states)] + [
            f"{y()} = s[0] + s[{states - 1}]"
        ]
        step += [f"if {x()} > s[0]:", f"    s[0] = {x()}"] if states == 1 and self.maybe(3) else []
        step = step if len(step) > states + 1 or self.maybe() else step[::-1]
        walk = self.nest({"t": steps}, *step)
        # Started only once, it ties the rows together.
        self.lines += (
            start + self.nest(free, *walk) if self.maybe(4) else self.nest(free, *start, *walk)
        )

    def stencil(self):
        """An array is updated from its own neighbours, so any loop may or may not be free."""
        extents = {axis: self.size(f"n{axis}", 3) for axis in "ijk"[: self.chance.choice([2, 3])]}
        x, y = self.layout("x", "input", extents), self.layout("y", "output", extents)
        self.lines += self.nest(extents, f"{y()} = {x()}")
        for _ in range(self.chance.choice([1, 1, 2])):
            moves = [
                {a: f"{a} + {self.chance.choice([0, 0, -1, 1])}" for a in extents} for _ in range(2)
            ]
            moves[0]["i"] = "i - 1"
            step = f"{y()} = T.max({y(**moves[0])}, {y(**moves[1])} - 2) + {x()}"
            self.lines += self.nest({axis: f"1, {n} - 1" for axis, n in extents.items()}, step)

    def recurrent_layer(self):
        steps, width = self.chance.choice([2, 4]), self.size("width", is_static=True)
        self.steps *= steps * width
        free = {"b": self.size("batch")} if self.maybe() else {}
        x, h = (
            self.layout(n, r, {"t": steps, "j": width} | free)
            for n, r in (("x", "input"), ("h", "output"))
        )
        w = self.layout("w", "input", {"k": width, "j": width}, low=-1, high=1)
        term = f"{h()} = {h()} + T.min(T.max({h(t='t - 1', j='k')}, -2), 2) * {w()}"
        step = self.nest({"j": width} | free, f"{h()} = {x()}")
        step += [
            "if t > 0:",
            *(f"    {s}" for s in self.nest({"j": width, "k": width} | free, term)),
        ]
        self.lines += self.nest({"t": steps}, *step)

    def bags(self):
        entries, free = self.size("entries"), {"d": self.size("width")} if not self.maybe(5) else {}
        self.steps = 40
        rows, words = self.size("rows", is_static=True), self.size("words")
        table = self.layout("table", "input", {"r": words} | free)
        self.array("input", "index", [entries], self.indices(words, entries))
        self.array("input", "weight", [entries])
        self.array("input", "offset", [rows + 1], self.offsets(rows, entries))
        out = self.layout("out", "output", {"b": rows} | free)
        term = table(r="index[e]") + self.chance.choice(["", " * weight[e]"])
        update = self.chance.choice(["{0} = {0} + {1}"] * 3 + ["{0} = T.max({0}, {1})"])
        bounds = {"e": "offset[b], offset[b + 1]"}
        if self.maybe(3):
            self.array("scratch", "total", [1])
            sums = self.nest(bounds, update.format("total[0]", term))
            self.lines += self.nest(
                {"b": rows} | free, "total[0] = ZERO", *sums, f"{out()} = total[0] * 2"
            )
        else:
            self.lines += self.nest({"b": rows} | free, f"{out()} = ZERO")
            self.lines += self.nest(
                {"b": rows}, *self.nest(bounds | free, update.format(out(), term))
            )

    def scatter(self):
        entries, free = self.size("entries"), {"d": self.size("width")} if not self.maybe(5) else {}
        self.steps = max(self.steps // self.number(entries), 1)
        rows = self.size("rows")
        x, out = (
            self.layout(n, r, {"r": rows} | free) for n, r in (("x", "input"), ("out", "output"))
        )
        values = self.layout("values", "input", {"e": entries} | free)
        by = ["e", *free] if self.maybe(4) else ["e"]
        shape = [({"e": entries} | free)[axis] for axis in by]
        self.array("input", "index", shape, self.indices(rows, *shape))
        target = out(r=f"index[{', '.join(by)}]")
        update = self.chance.choice(["{0} + {1}"] * 3 + ["{1}", "T.max({0}, {1})", "{1} - {0}"])
        self.lines += self.nest({"r": rows} | free, f"{out()} = {x()}")
        self.lines += self.nest(
            {"e": entries} | free, f"{target} = {update.format(target, values())}"
        )

    def routed(self):
        self.dtype, experts = "float32", self.chance.choice([3, 1, 4])
        tokens, picks = self.size("tokens", 8), self.chance.choice([1, 2])
        columns, depth = (
            self.size("columns", 8, is_static=True),
            self.size("depth", 2, is_static=True),
        )
        x = self.layout("x", "input", {"i": tokens, "k": depth})
        w = self.layout("w", "input", {"e": experts, "k": depth, "j": columns})
        self.array("input", "chosen", [tokens, picks], self.indices(experts, tokens, picks))
        self.array("input", "gate", [tokens, picks])
        y = self.layout("y", "output", {"i": tokens, "j": columns})
        term = f"gate[i, s] * {x()} * {w(e='chosen[i, s]')}"
        self.lines += self.nest({"i": tokens, "j": columns}, f"{y()} = ZERO")
        self.lines += self.nest(
            {"i": tokens, "s": picks, "j": columns, "k": depth}, f"{y()} = {y()} + {term}"
        )

    def grouped(self):
        self.dtype, experts, tokens = "float32", self.chance.choice([3, 2, 4]), self.size("tokens")
        columns, depth = self.size("columns", 8, True), self.size("depth", 2, True)
        x = self.layout("x", "input", {"i": tokens, "k": depth})
        w = self.layout("w", "input", {"e": experts, "k": depth, "j": columns})
        self.array("input", "offset", [experts + 1], self.offsets(experts, tokens))
        y = self.layout("y", "output", {"i": tokens, "j": columns})
        rows = {"i": "offset[e], offset[e + 1]", "j": columns, "k": depth}
        self.lines += self.nest({"i": tokens, "j": columns}, f"{y()} = ZERO")
        self.lines += self.nest({"e": experts}, *self.nest(rows, f"{y()} += {x()} * {w()}"))

    # TE, with plain stages before and after.

    def tensor(self, data, *shape):
        known = {dim.extent.name: dim.extent for dim in self.symbols}
        self.inputs.append(self.value(data))
        tensor = te.placeholder([eval(str(n), {}, known) for n in shape], str(data.dtype))
        self.buffers[tensor] = None
        return tensor

    def operand(self, *shape):
        tensor = self.tensor(data := self.numbers(*shape), *shape)
        if self.maybe():
            return te.compute(tensor.shape, lambda *at: tensor(*at) * 2 + 1), np.float64(
                data
            ) * 2 + 1
        return tensor, data.astype("float64")

    def ends_with(self, tensor, data):
        after = self.chance.randrange(4)
        if after == 1:
            tensor, data = topi.maximum(tensor, tirx.const(1, self.dtype)), np.maximum(data, 1)
        elif after == 2:
            tensor, data = topi.sum(tensor, -1), data.sum(-1)
        elif after == 3 and data.ndim == 2 and isinstance(tensor.shape[1], tirx.IntImm):
            w = self.tensor(
                weights := self.numbers(data.shape[1], 9, low=-1, high=1), data.shape[1], 9
            )
            tensor, data = topi.matmul(tensor, w), data @ weights
        self.func = te.create_prim_func([*self.buffers, tensor])
        self.outputs = [Value(None, (), self.dtype, data)]

    def masked(self, condition, term):
        choose = self.chance.choice([tirx.if_then_else, tirx.Select])
        return choose(condition, term, tirx.const(0, self.dtype))

    def running_sum(self):
        shape = [self.size(f"n{d}", 2 * (d == 0)) for d in range(self.chance.choice([2, 1, 3]))]
        (x, data), axis = self.operand(*shape), self.chance.randrange(len(shape))
        is_exclusive, spelling = self.maybe(3), self.chance.randrange(3)

        def element(*at):
            end = at[axis] + (not is_exclusive)
            k = te.reduce_axis((0, end if spelling == 1 else x.shape[axis]))
            term = x(*at[:axis], k, *at[axis + 1 :])
            return te.sum(term if spelling == 1 else self.masked(k < end, term), k)

        is_topi = not spelling and data.shape[axis] > 1
        y = (
            topi.cumsum(x, axis, exclusive=is_exclusive)
            if is_topi
            else te.compute(x.shape, element)
        )
        self.ends_with(y, data.cumsum(axis) - data * is_exclusive)

    def sparse_product(self):
        entries, width, rows, words = (self.size(n) for n in ("entries", "width", "rows", "words"))
        (table, dense), (weight, weights) = self.operand(words, width), self.operand(entries)
        index = self.tensor(picked := self.indices(words, entries), entries)
        offset = self.tensor(starts := self.offsets(rows, entries), f"{rows} + 1")
        sizes, spelling = self.tensor(self.numbers(rows), rows).shape, self.chance.randrange(3)

        def element(i, j):
            first, last = offset[i], offset[i + 1]
            k = te.reduce_axis([(first, last), (0, last - first), (0, index.shape[0])][spelling])
            e = first + k if spelling == 1 else k
            term = weight[e] * table[index[e], j]
            return te.sum(
                self.masked(tirx.all(first <= k, k < last), term) if spelling == 2 else term, k
            )

        sums = [weights[a:b] @ dense[picked[a:b]] for a, b in itertools.pairwise(starts)]
        self.ends_with(te.compute([sizes[0], table.shape[1]], element), np.array(sums))

    def segment_sum(self):
        entries, width, rows = (self.size(name) for name in ("entries", "width", "rows"))
        (x, data), (base, sums) = self.operand(entries, width), self.operand(rows, width)
        picked, spelling = self.indices(rows, entries), self.chance.randrange(3)
        np.add.at(sums, picked, data)
        if spelling == 0:
            index, k = self.tensor(picked, entries), te.reduce_axis((0, x.shape[0]))
            y = te.compute(base.shape, lambda i, j: te.sum(self.masked(index[k] == i, x[k, j]), k))
            y = topi.add(y, base)
        elif spelling == 1 and not self.symbols:
            y = topi.scatter_nd(base, self.tensor(picked[None], 1, entries), x, "add")
        else:
            spread = np.broadcast_to(picked[:, None], data.shape)
            y = topi.scatter_elements(base, self.tensor(spread, entries, width), x, 0, "add")
        self.ends_with(y, sums)

    def experts(self):
        self.dtype, count, is_turned = "float32", self.chance.choice([3, 1, 4]), self.maybe()
        tokens, columns, depth = (
            self.size("tokens", 8),
            self.size("columns", 8, True),
            self.size("depth", 2, True),
        )
        x, data = self.operand(tokens, depth)
        shape = [count, columns, depth] if is_turned else [count, depth, columns]
        w = self.tensor(weights := self.numbers(*shape), *shape)
        chosen, k = (
            self.tensor(picked := self.indices(count, tokens), tokens),
            te.reduce_axis((0, depth)),
        )

        def element(i, j):
            return te.sum(x[i, k] * (w[chosen[i], j, k] if is_turned else w[chosen[i], k, j]), k)

        sums = np.einsum("ik,ijk->ij" if is_turned else "ik,ikj->ij", data, weights[picked])
        self.ends_with(te.compute([x.shape[0], columns], element), sums)


KINDS = ["recurrence", "bags", "scatter", "running_sum", "sparse_product", "segment_sum"] * 2
KINDS += ["running_state", "stencil", "recurrent_layer", "routed", "grouped", "experts"]
