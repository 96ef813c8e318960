"""The rules that cut a problem into chunks, threads and blocks. They depend on sizes and the GPU alone."""

from __future__ import annotations

from dataclasses import replace

from cute_kernels.rows.spec import Tiling
from cute_kernels.runtime.hardware import Gpu
from cute_kernels.runtime.views import ceil_div, round_up

_MOST_CLUSTER = 8
_MOST_ROW_THREADS = 256  # larger blocks leave a multiprocessor too few to hide each other's barriers
_DATA_REGISTERS = 64  # that a thread may fill with its part of a row
_CHUNK_COUNTS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16)
_SHORT_COLUMN = 132  # rounds of chunks, up to which one block takes whole columns
_AHEAD_CHUNKS = 1 << 18  # of all inputs, that wait in L2 for their blocks; of twice as many, some are evicted unread
_LARGE = 1 << 21  # chunks, from which blocks that end soon keep the accesses to DRAM closer together


def power_of_two(n: int, least: int = 1, most: int = 1 << 62) -> int:
    """The least one that is `n` or more, within these bounds."""
    return max(least, min(1 << max(n - 1, 0).bit_length(), most))


def _row_threads(length: int, chunks: int, most: int = _MOST_ROW_THREADS) -> int:
    """Up to eight even in a short row, so that a load covers whole sectors and lines."""
    return power_of_two(ceil_div(length, chunks), power_of_two(length, most=8 if length > 8 else 4), most)


def _block(threads: int, chunks: int, least_chunks: int = 256) -> int:
    """A GPU starts about one block a nanosecond, so a block with too little to do cannot keep memory busy."""
    return max(threads, 128, power_of_two(least_chunks // chunks, most=512))


def _covering(length: int, vector: int, threads: int, cluster: int = 1) -> Tiling:
    """A thread takes as many chunks as cover the row."""
    chunks = next(n for n in _CHUNK_COUNTS if n * threads * cluster >= length)
    return Tiling(vector, threads, chunks, _block(threads, chunks), cluster)


def for_map(length: int, vector: int, item_bytes: int) -> Tiling:
    """`length` counts a row's chunks. A thread takes 32 bytes of the widest operand."""
    wanted = min(32 // (vector * item_bytes), 8)
    threads = _row_threads(length, wanted, 128)
    chunks = min(wanted, ceil_div(length, threads))
    return Tiling(vector, threads, chunks, _block(threads, chunks, 128 * wanted))


def _resident_teams(gpu: Gpu, rows: int, length: int, chunks: int, ragged: bool) -> list[tuple[int, int]]:
    """A block's threads along a row and a cluster's blocks, from the best on."""
    clusters = [n for n in (1, 2, 4, _MOST_CLUSTER) if n == 1 or gpu.sm >= 90]
    if rows * clusters[-1] <= gpu.processors and length > 2048:
        clusters = clusters[-1:]  # few rows: spread each over many multiprocessors
    teams = [(_row_threads(ceil_div(length, n), chunks), n) for n in clusters]
    if ragged:  # these need more registers, which small blocks waste fewer of
        teams[1:1] = [(min(threads, 128), n) for threads, n in teams[1:]]
    return [*teams, (2 * _MOST_ROW_THREADS, clusters[-1])]


def for_resident(gpu: Gpu, rows: int, length: int, vector: int, registers: int, ragged: bool) -> Tiling | None:
    """A row stays in registers, `registers` for each element. None if it does not fit."""
    most, large = min(_DATA_REGISTERS // (vector * registers), _CHUNK_COUNTS[-1]), rows * length >= _LARGE
    chunks = 8 if vector == 1 else 2 if large else 4
    for threads, cluster in _resident_teams(gpu, rows, length, min(chunks, most), ragged):
        if threads * cluster * most >= length:
            tiling = _covering(length, vector, threads, cluster)
            crowded = tiling.chunks * vector * registers > _DATA_REGISTERS // 2
            # With fewer threads, 16-bit rows have too few bytes in flight. A full ragged one would spill.
            fits = cluster > 1 and tiling.chunks < most if ragged else threads == _MOST_ROW_THREADS
            blocks = 768 // threads if crowded and fits and vector == 8 and threads <= _MOST_ROW_THREADS else 0
            ahead = power_of_two(_AHEAD_CHUNKS // (registers * length) + 1) // 2
            ahead *= gpu.sm >= 90 and large and threads >= 128
            return replace(tiling, ragged=ragged, crowded=crowded, blocks=blocks, ahead=ahead)
    return None


def for_short_columns(length: int) -> Tiling:
    """One thread for each row, where rows are short and lie side by side in memory."""
    return _covering(length, 1, 1)


def for_row_reduction(gpu: Gpu, rows: int, length: int, vector: int) -> tuple[Tiling, int]:
    """Also gives the parts that a row is split into, which a second launch combines."""
    most = 8 if vector == 1 else 4
    threads = _row_threads(length, most)
    chunks = power_of_two(ceil_div(length, threads), most=most)
    tiling = Tiling(vector, threads, chunks, _block(threads, chunks, 512))
    tiles = ceil_div(length, tiling.span)
    blocks = min(tiles // 2, ceil_div(8 * gpu.processors, rows))  # of a row, that would fill the GPU
    if gpu.sm >= 90 and tiles > 2 and (tiles <= 4 * _MOST_CLUSTER or rows * _MOST_CLUSTER >= 2 * gpu.processors):
        cluster = power_of_two(tiles if rows < gpu.processors else tiles // 4, most=_MOST_CLUSTER)
        return replace(tiling, cluster=cluster), 1
    return tiling, max(blocks, 1)


def _fills(blocks: int, slots: int) -> bool:
    return blocks >= 0.9 * round_up(blocks, slots)


def for_column_reduction(
    gpu: Gpu, batches: int, rows: int, length: int, vector: int, light: bool
) -> tuple[Tiling, int]:
    """Also gives the parts that the rows are split into. `light`: one input, and one float for each total."""
    chunks = power_of_two(rows, most=8 if vector == 1 else 4)
    if batches * length >= gpu.processors * 512 or rows <= max(4, vector):
        return Tiling(vector, 128, chunks, 128), 1
    narrow = power_of_two(min(length, max(batches * length // gpu.processors, 4)), most=32)
    if rows <= _SHORT_COLUMN * chunks:
        lines = power_of_two(ceil_div(rows, chunks), max(vector, 32 // narrow), 256 // narrow)
        return Tiling(vector, narrow, chunks, narrow * lines), 1
    # Strips that fill the GPU by themselves save the second launch.
    if light and rows * narrow <= 2 * 8 * 512 and _fills(batches * ceil_div(length, narrow), gpu.processors):
        return Tiling(vector, narrow, 8, 512, blocks=1), 1
    for threads in (32, 16, 8):
        if threads <= length and _fills(batches * ceil_div(length, threads), 2 * gpu.processors):
            return Tiling(vector, threads, chunks, 512, blocks=2 * light), 1
    threads = power_of_two(length, most=16)
    strips, bands = batches * ceil_div(length, threads), ceil_div(rows, 256 // threads * chunks)
    parts = max(1, min(4 * gpu.processors // strips, bands, _SHORT_COLUMN * chunks))
    return Tiling(vector, threads, chunks, 256, blocks=4 * light), parts


def for_rope(total: int, heads: int, vector: int) -> tuple[int, int]:
    """The heads that a thread takes, and a block's threads. `total` counts all chunks."""
    return min(power_of_two(heads), 1 if total < _LARGE // 4 else 2 if vector > 2 else 8), 128


def for_transposition(rows: int, columns: int, vector: int, across: int, item_bytes: int, inputs: int) -> Tiling:
    """A tile whose rows and columns each fill a cache line or more."""
    tall = item_bytes == 1 or (item_bytes == 2 and inputs == 1 and rows * columns >= _LARGE * 8)
    elements = min(16384 if tall else 2048 if item_bytes == 8 else 4096, 4096 * vector)
    height = power_of_two(rows, across, 128 if tall else 64)
    threads = power_of_two(ceil_div(columns, vector), most=min(elements // height // vector, 256))
    chunks = max(1, threads * height // 256)
    return Tiling(vector, threads, chunks, threads * height // chunks, across=across)
