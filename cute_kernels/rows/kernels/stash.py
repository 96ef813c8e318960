"""An input that is needed only after a reduction waits in shared memory, where it takes no registers."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Uint8

from cute_kernels.device import words
from cute_kernels.rows.kernels.operands import (
    Chunk,
    Words,
    column_addresses,
    coordinate,
    item_bytes,
    pick,
    read,
    shape_of,
)
from cute_kernels.rows.spec import Access, RowSpec

_MOST_BYTES = 64 << 10


def _line_bytes(spec: RowSpec, operands: Sequence[Any]) -> int:
    """What a block stashes for each row: the aligned vectors that hold its tile. 0 if the kernel stashes nothing."""
    late = spec.program.late
    if late is None or not spec.tiling.crowded or spec.accesses[late] not in (Access.VECTOR, Access.SHIFTED):
        return 0
    if spec.accesses[late] is Access.SHIFTED and not spec.spares_a_chunk:  # its last vector may overhang
        return 0
    size = spec.tiling.vector * item_bytes(operands[late])
    fits = size % 16 == 0 and size * spec.tiling.chunks * spec.tiling.block <= _MOST_BYTES
    return size * spec.tiling.span + 16 * (spec.accesses[late] is Access.SHIFTED) if fits else 0


def stash_bytes(spec: RowSpec, operands: Sequence[Any]) -> int:
    return _line_bytes(spec, operands) * spec.tiling.lines


def stash(spec: RowSpec, operands: Sequence[Any], chunks: Sequence[Chunk]) -> Callable[[], list[Words]]:
    """Starts to copy the late input, and gives the function that reads it."""
    assert spec.program.late is not None
    tensor, access, length = operands[spec.program.late], spec.accesses[spec.program.late], _line_bytes(spec, operands)
    if not length:
        return lambda: read(tensor, access, chunks)
    tiling, size, shifts = spec.tiling, spec.tiling.vector * item_bytes(tensor), access is Access.SHIFTED
    line, thread = coordinate(Int32(cute.arch.thread_idx()[0]), (None, tiling.threads))
    place = Int32(cute.arch.get_dyn_smem(Uint8, 16).toint()) + line * length + thread * size
    first = column_addresses(tensor, access, chunks[0])(0)
    shift = Int32(first) & 15 if shifts else 0
    columns = cutlass.min(shape_of(tensor)[-1] - chunks[0].start, tiling.span * tiling.vector + 16)
    left = pick(chunks[0].live, Int32(columns) * item_bytes(tensor) + shift, 0)  # bytes from the first aligned one

    def copy(offset: int, wanted: Any = True) -> None:
        valid_bytes = pick(left - offset >= 16, Int32(16), 0)  # a row's ends are read apart
        words.copy_to_shared(place + offset, (first & -16) + offset, valid_bytes, wanted)

    offsets = range(0, tiling.span * size, tiling.threads * size)
    for offset, start in itertools.product(offsets, range(0, size, 16)):
        copy(offset + start)
    if shifts:
        copy(offsets[-1] + size, thread == tiling.threads - 1)
    cute.arch.cp_async_commit_group()
    cute.arch.sync_threads()  # or the compiler puts some of the copies behind the wait for the row
    ends = read(tensor, access, chunks[tiling.chunks :])

    def collect() -> list[Words]:
        cute.arch.cp_async_wait_group(0)
        if not shifts:  # a thread reads only its own copies
            return [words.load(place + offset, size, True) for offset in offsets] + ends
        cute.arch.sync_threads()
        return [words.shifted(words.load(place + offset, size + 16, True), shift) for offset in offsets] + ends

    return collect
