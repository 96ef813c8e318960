"""Runs a program on all of a thread's elements together, and answers its requests."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from cute_kernels.device import functors, words
from cute_kernels.device.convert import DTYPES
from cute_kernels.device.functors import Pair
from cute_kernels.device.reductions import lane_reduce
from cute_kernels.rows.kernels.operands import Chunk, Words, pick, read, write, write_values
from cute_kernels.rows.kernels.stash import stash
from cute_kernels.rows.spec import EXPONENTIALS, MAX, MIN, PEAK, STATE_FLOATS, STORE, SUM, Access, RowSpec

State = tuple[Float32, ...]
Table = list[list[Any]]  # something for each element, by chunk and then by lane

_LOWEST = -3.4028234663852886e38
# How a request combines two values, and the value that changes nothing.
_FOLDS = {
    SUM: (functors.add, 0.0),
    MAX: (functors.maximum, -math.inf),
    MIN: (functors.minimum, math.inf),
    PEAK: (functors.maximum, _LOWEST),
    EXPONENTIALS: (functors.add, 0.0),
}


def identity(kind: str) -> State:
    return (Float32(_LOWEST),) * (kind == EXPONENTIALS) + (Float32(_FOLDS[kind][1]),)


def merge(kind: str, a: State, b: State) -> State:
    """A sum of exponentials is `(level, total)`, and stands for `total * exp(level)`."""
    if kind != EXPONENTIALS:
        return (_FOLDS[kind][0](a[0], b[0]),)
    level = functors.maximum(a[0], b[0])
    return level, a[1] * functors.exp(a[0] - level) + b[1] * functors.exp(b[0] - level)


def _fold(kind: str, requests: Table, chunks: Sequence[Chunk]) -> State:
    op, neutral = _FOLDS[kind]
    parts = [lane_reduce([request[-1] for request in lanes], op) for lanes in requests]
    total = lane_reduce([pick(chunk.valid, part, neutral) for chunk, part in zip(chunks, parts, strict=True)], op)
    return (*requests[0][0][1:-1], total)


def _cast(value: Any, source: Any, target: Any) -> Any:
    """As torch converts an operand to the dtype of the result. A Python float keeps all of fp32's precision."""
    wide = Float32 if issubclass(target, cutlass.Float) else Int64 if target is Int64 else Int32
    if source is target or target is wide or (source is None and wide is Float32):
        return wide(value)
    return words.rounded(value, target)


def _lanes(spec: RowSpec, index: int, source: Any, chunk: Chunk, found: Words | None) -> list[Any]:
    """What an input gives each element, or each pair, of a chunk."""
    cast = spec.program.cast and DTYPES[spec.program.cast]
    if found is None:
        return [_cast(source, None, cast) if cast else source] * chunk.width
    uniform = spec.accesses[index] is Access.UNIFORM and not spec.padded
    dtype = cutlass.Uint8 if index in spec.unsigned else source.element_type
    if spec.program.paired:
        return [Pair(word, dtype) for word in (words.join(found * 2, 16) * -(-chunk.width // 2) if uniform else found)]
    values = words.decode(found, dtype, 1 if uniform else chunk.width)
    return [_cast(value, dtype, cast) if cast else value for value in values] * (chunk.width if uniform else 1)


def fetch(spec: RowSpec, operands: Sequence[Any], chunks: Sequence[Chunk], roomy: bool = False) -> dict[int, Any]:
    """Issues the loads of all inputs that are tensors and not transposed. Stashed words come as a function."""
    wanted = [i for i in range(spec.inputs) if spec.accesses[i] is not Access.VALUE and i not in spec.transposed]
    late = spec.program.late
    found: dict[int, Any] = {}
    if late in wanted and spec.tiling.crowded:
        found[late] = stash(spec, operands, chunks)
    found |= {i: read(operands[i], spec.accesses[i], chunks, spec.padded, roomy) for i in wanted if i not in found}
    return found


def arguments(spec: RowSpec, operands: Sequence[Any], chunks: Sequence[Chunk], found: dict[int, Any]) -> Table:
    """The program's arguments for each element."""

    @functools.cache
    def values(i: int) -> Table:
        loaded = found[i]() if callable(found.get(i)) else found.get(i, [None] * len(chunks))
        return [_lanes(spec, i, operands[i], chunk, part) for chunk, part in zip(chunks, loaded, strict=True)]

    def argument(i: int, chunk: int, lane: int) -> Any:
        return (lambda: values(i)[chunk][lane]) if i == spec.program.late and i in found else values(i)[chunk][lane]

    lanes = [-(-chunk.width // 2) if spec.program.paired else chunk.width for chunk in chunks]
    return [[[argument(i, c, lane) for i in range(spec.inputs)] for lane in range(n)] for c, n in enumerate(lanes)]


def _pair_words(pairs: Sequence[Pair], lanes: slice) -> Words:
    first = lanes.start or 0
    return [pair.word >> 16 * (first % 2) for pair in pairs[first // 2 : -(-lanes.stop // 2)]]


def _store(spec: RowSpec, index: int, tensor: cute.Tensor, chunks: Sequence[Chunk], requests: Table) -> None:
    for chunk, lanes in zip(chunks, requests, strict=True):
        values = [value for _, value in lanes]
        if spec.program.paired:
            write(tensor, spec.accesses[index], chunk, functools.partial(_pair_words, values))
        else:
            write_values(tensor, spec.accesses[index], chunk, values, spec.sm)


def _send(run: Any, answer: Any) -> Any:
    try:
        return run.send(answer)
    except StopIteration:
        return (None,)


def _each(function: Callable[..., Any], *tables: Table) -> Table:
    return [[function(*items) for items in zip(*lanes, strict=True)] for lanes in zip(*tables, strict=True)]


def _answer(state: Sequence[Float32]) -> Any:
    return state[0] if len(state) == 1 else tuple(state)


def run(
    spec: RowSpec,
    elements: Table,
    chunks: Sequence[Chunk],
    operands: Sequence[Any] | None = None,
    exchange: Callable[[str, State], State] | None = None,
) -> Any:
    """Runs the program and stores its outputs in `operands`, with `exchange` to make the reductions not yet known.

    Without `operands` it only runs up to the first such reduction, and returns the thread's state of it.
    """
    known = spec.inputs - spec.totals  # the next input that holds a total
    outputs = iter(range(spec.inputs, len(spec.accesses)))
    runs = _each(lambda inputs: spec.program.function(*inputs[: spec.inputs - spec.totals]), elements)
    answers = _each(lambda _: None, elements)
    while True:
        requests = _each(_send, runs, answers)
        kind, shared = requests[0][0][0], None
        if kind is None:
            return None
        if kind == STORE:
            if operands is not None:
                index = next(outputs)
                _store(spec, index, operands[index], chunks, requests)
        elif known < spec.inputs:
            if kind == PEAK:  # neighbours may belong to different reductions here
                answers = _each(lambda request: functors.maximum(request[1], _LOWEST), requests)
            else:
                start, known = known, known + STATE_FLOATS[kind]
                answers = [[_answer(inputs[start:known]) for inputs in lanes] for lanes in elements]
            continue
        elif kind == PEAK:
            shared = functors.maximum(_fold(kind, requests, chunks)[0], _LOWEST)
        elif exchange is None:
            return _fold(kind, requests, chunks)
        else:
            shared = _answer(exchange(kind, _fold(kind, requests, chunks)))
        answers = [[shared] * len(lanes) for lanes in elements]
