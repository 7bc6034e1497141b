"""Converts RNN, GRU and LSTM.

One product projects the inputs of all steps. Each step then multiplies the hidden state by the
recurrent weights, which stay constant and so are packed, and writes its state straight into Y.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tensorkiln.base.errors import ModelError
from tensorkiln.frontend.builder import OnnxBuilder
from tensorkiln.frontend.checks import expect_length, expect_one_of, expect_rank
from tensorkiln.frontend.control import Iteration, add_loop, single
from tensorkiln.frontend.converters import activation
from tensorkiln.frontend.converters.quantised import dynamic_product
from tensorkiln.frontend.converters.scan_loop import flipped, slice_at
from tensorkiln.frontend.registry import converter
from tensorkiln.graph.ir import Value
from tensorkiln.graph.operator import equal
from tensorkiln.ir.index import Index

_Activation = Callable[[OnnxBuilder, Value], Value]

_ACTIVATIONS: dict[str, tuple[Callable[..., Value], dict[str, float]]] = {
    "relu": (activation.relu, {}),
    "tanh": (lambda b, x: b.apply("tanh", x), {}),
    "sigmoid": (lambda b, x: b.apply("sigmoid", x), {}),
    "affine": (
        lambda b, x, alpha, beta: b.apply("add", b.scaled(x, alpha), beta),
        {"alpha": 1.0, "beta": 0.0},
    ),
    "leakyrelu": (activation.leaky_relu, {"alpha": 0.01}),
    "thresholdedrelu": (
        lambda b, x, alpha: b.apply("select", b.apply("lt", x, alpha), 0, x),
        {"alpha": 1.0},
    ),
    "scaledtanh": (
        lambda b, x, alpha, beta: b.scaled(b.apply("tanh", b.scaled(x, beta)), alpha),
        {"alpha": 1.0, "beta": 1.0},
    ),
    "hardsigmoid": (activation.hard_sigmoid, {"alpha": 0.2, "beta": 0.5}),
    "elu": (activation.elu, {"alpha": 1.0}),
    "softsign": (lambda b, x: b.apply("div", x, b.apply("add", b.apply("abs", x), 1)), {}),
    "softplus": (activation.softplus, {}),
}
"""Each function, and the defaults of its parameters."""


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[_Activation]:
    """Returns the named activations. Each takes the next alpha and beta only if it has them."""
    given = {"alpha": iter(alphas), "beta": iter(betas)}
    functions: list[_Activation] = []
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise ModelError(f"there is no activation {name!r}")
        function, defaults = _ACTIVATIONS[name.lower()]
        functions.append(partial(function, **{k: next(given[k], x) for k, x in defaults.items()}))
    return functions


@dataclass(frozen=True)
class _Weights:
    """Holds W or R of one direction, transposed."""

    matrix: Value
    quantisation: Sequence[Value] = ()
    """If it holds codes: their scale and zero point, each one number or one for each column."""

    def mapped(self, function: Callable[[Value], Value]) -> _Weights:
        return _Weights(function(self.matrix), list(map(function, self.quantisation)))

    def times(self, b: OnnxBuilder, x: Value) -> Value:
        if self.quantisation:
            return dynamic_product(b, x, self.matrix, *self.quantisation)
        return b.apply("matmul", x, self.matrix)


@dataclass(frozen=True)
class _Cell:
    """Holds what one step of one direction works with. Its values belong to the step's builder."""

    b: OnnxBuilder
    hidden: Index
    projected: Value
    """This step's input times W, plus the biases: [batch, gates * hidden]."""
    recurrent: _Weights
    extra: Value | None
    """LSTM's peepholes, or the part of GRU's bias that the reset gate scales."""
    functions: Sequence[_Activation]
    clip: float | None

    def gates(self, x: Value, first: int, count: int = 1) -> Value:
        return self.b.slice(x, {x.rank - 1: (first * self.hidden, 1, count * self.hidden)})

    def summed(self, state: Value, first: int, count: int) -> Value:
        """Returns `count` gates from `first` on, before their activations."""
        weights = self.recurrent.mapped(lambda x: self.gates(x, first, count) if x.rank else x)
        product = weights.times(self.b, state)
        return self.b.apply("add", product, self.gates(self.projected, first, count))

    def activated(self, function: int, x: Value) -> Value:
        if self.clip is not None:
            x = activation.clip_6(self.b, x, min=-self.clip, max=self.clip)
        return self.functions[function](self.b, x)


def _rnn_step(cell: _Cell, h: Value) -> list[Value]:
    return [cell.activated(0, cell.summed(h, 0, 1))]


def _gru_step(cell: _Cell, h: Value, *, linear_before_reset: bool) -> list[Value]:
    b = cell.b
    if linear_before_reset:
        product = cell.recurrent.times(b, h)
        update, reset = (
            cell.activated(0, b.apply("add", cell.gates(product, n), cell.gates(cell.projected, n)))
            for n in range(2)
        )
        linear = cell.gates(product, 2)
        linear = b.apply("add", linear, cell.extra) if cell.extra else linear
        candidate = b.apply("add", b.apply("mul", reset, linear), cell.gates(cell.projected, 2))
    else:
        both = cell.activated(0, cell.summed(h, 0, 2))
        update, reset = cell.gates(both, 0), cell.gates(both, 1)
        candidate = cell.summed(b.apply("mul", reset, h), 2, 1)
    new = b.apply("mul", b.apply("sub", 1, update), cell.activated(1, candidate))
    return [b.apply("add", new, b.apply("mul", update, h))]


def _lstm_step(cell: _Cell, h: Value, c: Value, *, input_forget: bool) -> list[Value]:
    b, sums = cell.b, cell.summed(h, 0, 4)

    def gate(number: int, peeped: Value) -> Value:
        x = cell.gates(sums, number)
        if cell.extra:
            x = b.apply("add", x, b.apply("mul", cell.gates(cell.extra, number), peeped))
        return cell.activated(0, x)

    let_in = gate(0, c)
    kept = b.apply("sub", 1, let_in) if input_forget else gate(2, c)
    new = b.apply("mul", let_in, cell.activated(1, cell.gates(sums, 3)))
    c = b.apply("add", b.apply("mul", kept, c), new)
    # As in ONNX Runtime, `clip` bounds the gates but not the cell state.
    return [b.apply("mul", gate(1, c), cell.functions[2](b, c)), c]


@dataclass(frozen=True)
class _Kind:
    gates: int
    default_activations: tuple[str, ...]
    step: Callable[..., list[Value]]
    splits_bias: bool = False
    """Whether the last gate's recurrent bias is the cell's `extra`."""


def _expect_shape(b: OnnxBuilder, x: Value | None, what: str, *shape: Index) -> None:
    if x is not None:
        expect_rank(x, what, len(shape))
        for axis, (found, wanted) in enumerate(zip(x.shape, shape, strict=True)):
            b.require(
                equal(found, wanted, f"axis {axis} of {what} is ", found, " and not ", wanted)
            )


def _fitted(b: OnnxBuilder, x: Value, what: str, *shape: Index) -> Value:
    """Returns `x` with just these dimensions, though its own may be other symbols."""
    _expect_shape(b, x, what, *shape)
    return b.reshape(x, shape)


def _recur(
    b: OnnxBuilder,
    kind: _Kind,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None,
    lengths: Value | None,
    initial: Sequence[Value | None],
    peepholes: Value | None,
    quantisation: Sequence[Sequence[Value]] = ((), ()),
    *,
    direction: str,
    activations: Sequence[str] | None = None,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    hidden_size: int | None = None,
    layout: int = 0,
) -> list[Value]:
    """Builds a recurrent layer of this kind, and returns Y and the last states.

    `quantisation` has the scales and zero points of W and of R, by direction.
    """
    expect_one_of(direction, "direction", "forward", "reverse", "bidirectional")
    expect_one_of(layout, "layout", 0, 1)
    if clip is not None and not clip > 0:
        raise ModelError(f"clip must be above 0, but is {clip}")
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    ways, each = len(backwards), len(kind.default_activations)
    names = activations or kind.default_activations * ways
    expect_length(names, "activations", each * ways)
    functions = _activations(names, activation_alpha, activation_beta)

    def time_first(value: Value, what: str) -> Value:
        expect_rank(value, what, 3)
        return b.transpose(value, (1, 0, 2)) if layout else value

    x = time_first(x, "X")
    expect_rank(r, "R", 3)
    steps, batch, width = x.shape
    hidden = r.shape[2] if hidden_size is None else hidden_size
    columns = kind.gates * hidden
    w, r = _fitted(b, w, "W", ways, columns, width), _fitted(b, r, "R", ways, columns, hidden)
    for name, parameters in zip("WR", quantisation, strict=True):
        for given in parameters:
            shape = (ways, columns) if given.rank > 1 else (ways,)
            _expect_shape(b, given, f"a scale or zero point of {name}", *shape)
    bias = bias and _fitted(b, bias, "B", ways, 2 * columns)
    peepholes = peepholes and _fitted(b, peepholes, "P", ways, 3 * hidden)
    lengths = lengths and b.reshape(_fitted(b, lengths, "sequence_lens", batch), (batch, 1))
    states = [
        _fitted(b, time_first(state, name), name, ways, batch, hidden)
        if state
        else b.full(0, (ways, batch, hidden), x.dtype)
        for state, name in zip(initial, ("initial_h", "initial_c"), strict=False)
    ]

    def run(way: int) -> list[Value]:
        """Returns Y and the last states of one direction, each with an axis for the directions."""
        weights, recurrent = (
            _Weights(b.transpose(m, (0, 2, 1)), own).mapped(lambda x: slice_at(b, x, 0, way))
            for m, own in zip((w, r), quantisation, strict=True)
        )
        projected = weights.times(b, b.reshape(x, (steps * batch, width)))
        extra = peepholes and slice_at(b, peepholes, 0, way)
        if bias:
            summed, extra = _biases(b, kind, slice_at(b, bias, 0, way), hidden, extra)
            projected = b.apply("add", projected, summed)
        projected = b.reshape(projected, (steps, batch, columns))

        def step(inner: OnnxBuilder, number: Index, old: Sequence[Value]) -> Iteration:
            time = steps - 1 - number if backwards[way] else number
            row = slice_at(inner, inner.capture(projected), 0, time)
            own, more = functions[way * each :], extra and inner.capture(extra)
            new = kind.step(
                _Cell(inner, hidden, row, recurrent.mapped(inner.capture), more, own, clip), *old
            )
            if lengths:
                live = inner.apply("lt", time, inner.capture(lengths))
                new = [inner.apply("select", live, *pair) for pair in zip(new, old, strict=True)]
            return Iteration(new, [single(new[0])] if b.wanted_results[:1] == (True,) else [])

        last, collected = add_loop(b, steps, [slice_at(b, s, 0, way) for s in states], step)
        y = collected[0].data if collected else b.full(0, (steps, batch, hidden), x.dtype)
        y = flipped(b, y, 0) if backwards[way] else y
        if lengths:
            times = b.cast(b.positions(steps, trailing=2), lengths.dtype)
            y = b.apply("select", b.apply("lt", times, lengths), y, 0)
            last = [b.apply("select", b.apply("lt", 0, lengths), state, 0) for state in last]
        y = b.reshape(y, (steps, 1, batch, hidden))
        return [y, *(b.reshape(state, (1, batch, hidden)) for state in last)]

    y, *last = (
        b.apply("concat", *parts, axis=parts[0].rank - 3) if ways > 1 else parts[0]
        for parts in zip(*map(run, range(ways)), strict=True)
    )
    if layout:
        return [b.transpose(y, (2, 0, 1, 3)), *(b.transpose(state, (1, 0, 2)) for state in last)]
    return [y, *last]


def _biases(
    b: OnnxBuilder, kind: _Kind, both: Value, hidden: Index, extra: Value | None
) -> tuple[Value, Value | None]:
    """Returns the bias that can be added to the projected input once, and the cell's `extra`."""
    columns = kind.gates * hidden
    of_input, of_state = (b.slice(both, {0: (start, 1, columns)}) for start in (0, columns))
    if kind.splits_bias:
        extra = b.slice(of_state, {0: (columns - hidden, 1, hidden)})
        front = b.slice(of_state, {0: (0, 1, columns - hidden)})
        of_state = b.apply("concat", front, b.full(0, (hidden,), both.dtype), axis=0)
    return b.apply("add", of_input, of_state), extra


@converter("RNN", passes_on=[_recur])
def rnn(
    b: OnnxBuilder,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    *,
    activations: Sequence[str],
    **attributes: Any,
) -> list[Value]:
    # The schema's default names two activations, whatever the direction.
    if len(activations) == 2 and attributes["direction"] != "bidirectional":
        activations = activations[:1]
    kind = _Kind(1, ("Tanh",), _rnn_step)
    return _recur(b, kind, x, w, r, bias, lengths, [h], None, activations=activations, **attributes)


@converter("GRU", passes_on=[_recur])
def gru(
    b: OnnxBuilder,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    *,
    linear_before_reset: int,
    **attributes: Any,
) -> list[Value]:
    linear = bool(linear_before_reset)
    kind = _Kind(3, ("Sigmoid", "Tanh"), partial(_gru_step, linear_before_reset=linear), linear)
    return _recur(b, kind, x, w, r, bias, lengths, [h], None, **attributes)


@converter("LSTM", passes_on=[_recur])
def lstm(
    b: OnnxBuilder,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    c: Value | None = None,
    peepholes: Value | None = None,
    *,
    input_forget: int,
    quantisation: Sequence[Sequence[Value]] = ((), ()),
    **attributes: Any,
) -> list[Value]:
    kind = _Kind(
        4, ("Sigmoid", "Tanh", "Tanh"), partial(_lstm_step, input_forget=bool(input_forget))
    )
    return _recur(b, kind, x, w, r, bias, lengths, [h, c], peepholes, quantisation, **attributes)
