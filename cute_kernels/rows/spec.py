"""All that a row kernel is specialised on.

Its tensors share their modes. The last one holds the columns, and the others together count the rows.
A chunk is `vector` neighbouring elements of a row, which one thread moves at once.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

# What a program asks of its kernel. Each of the four reductions is over the row, and keeps this many floats.
SUM, MAX, MIN, EXPONENTIALS = "sum", "max", "min", "exponentials"
STATE_FLOATS = {SUM: 1, MAX: 1, MIN: 1, EXPONENTIALS: 2}
PEAK = "peak"  # a finite upper bound that a thread's values share, and that costs no exchange
STORE = "store"  # to the next output

LEAST_SCALE = 2.0**-126  # of FP8 codes: the least fp32 with a finite reciprocal and full precision


@dataclass(frozen=True)
class Program:
    """A generator that takes one element of each input, yields `(request, *values)` and is sent each answer."""

    function: Callable[..., Any]
    reductions: tuple[str, ...] = ()  # that it requests, in order
    late: int | None = None  # this input is needed only after a reduction, and arrives as a function that gives it
    held: int = 1  # floats that it keeps for each element across a reduction
    cast: str | None = None  # the dtype that its inputs are converted to first
    paired: bool = False  # it takes and gives `Pair`s

    def __str__(self) -> str:
        function = getattr(self.function, "func", self.function)
        words = [getattr(x, "__name__", str(x)) for x in (function, *getattr(self.function, "args", ()))]
        return " ".join(words)

    def next_reduction(self, totals: int) -> str:
        """The one that follows those that make up this many floats."""
        return [kind for kind in self.reductions for _ in range(STATE_FLOATS[kind])][totals]


class Access(enum.Enum):
    """How a chunk of an operand is reached."""

    VECTOR = "aligned vectors"
    SHIFTED = "cut from the aligned vectors around it"
    STRIDED = "element by element"
    UNIFORM = "one element for the whole row"
    VALUE = "not a tensor"


@dataclass(frozen=True)
class Tiling:
    vector: int
    threads: int  # of a block, along a row
    chunks: int  # of each operand, that a thread has in flight
    block: int  # threads
    cluster: int = 1  # blocks that share a row
    ragged: bool = False  # rows do not start or end on whole chunks
    crowded: bool = False  # a row fills the registers, so a late input waits in shared memory
    blocks: int = 0  # that must fit on a multiprocessor together, if the compiler needs telling
    ahead: int = 0  # a block brings its tile of the row this far on into L2
    across: int = 1  # elements in a chunk of an input that is transposed on its way

    @property
    def lines(self) -> int:
        """Rows that a block's threads lie on."""
        return self.block // self.threads

    @property
    def span(self) -> int:
        """Chunks of one row that a block takes at a time."""
        return self.threads * self.chunks


@dataclass(frozen=True)
class RowSpec:
    program: Program
    tiling: Tiling
    accesses: tuple[Access, ...]  # of the inputs, and then of the outputs
    outputs: int
    totals: int  # the last inputs are this many floats of reductions that earlier kernels made
    sm: int
    shared_bytes: int  # of a multiprocessor
    unsigned: tuple[int, ...] = ()  # operands of uint8, which the DSL hands to a kernel as int8
    wide: bool = False  # rows or columns are counted in 64 bits
    padded: bool = False  # inputs may be smaller than the output, and read as zero beyond their ends
    prefetched: tuple[int, ...] = ()  # the inputs that `Tiling.ahead` applies to
    transposed: tuple[int, ...] = ()  # inputs that come with their last two modes swapped

    def __str__(self) -> str:
        return f"{self.program}, {self.tiling}, {'/'.join(access.name.lower() for access in self.accesses)}"

    @property
    def inputs(self) -> int:
        return len(self.accesses) - self.outputs

    @property
    def spares_a_chunk(self) -> bool:
        """Whether a ragged row's last chunk joins its end, so that no shifted input is read past the row."""
        return self.tiling.ragged and Access.SHIFTED in self.accesses

    @property
    def dependent_launch(self) -> bool:
        return self.sm >= 90


@dataclass(frozen=True)
class RopeSpec:
    vector: int
    heads: int  # that one thread rotates by the same angles
    block: int
    interleaved: bool
    inverse: bool
    partial: bool  # some columns are only copied
    bits: int  # in the index of a frequency
    access: Access  # of the input and the output
    tables: Access
    sm: int
    wide: bool
