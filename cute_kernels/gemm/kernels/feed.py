"""An operand's way from global into shared memory, by TMA or by cp.async."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int16, Int32, Int64, Uint32
from cutlass.cute.nvgpu import cpasync

from cute_kernels.device import ptx
from cute_kernels.device.functors import where
from cute_kernels.device.handle import Handle
from cute_kernels.device.shared import SharedMemory, SharedTile
from cute_kernels.gemm.kernels.scheduler import Work
from cute_kernels.runtime.views import ceil_div, round_up

_EVICT_FIRST = 0x12F0000000000000  # what `createpolicy.fractional.L2::evict_first` gives
_SWIZZLED_LINES = 8  # after which a swizzle repeats


def contiguous_mode(tensor: cute.Tensor) -> int | None:
    """The mode whose stride is known to be 1."""
    return next((mode for mode, step in enumerate(tensor.stride) if isinstance(step, int)), None)


def _gate_order(run: int, extent: Int32, step: Any = 1) -> cute.Layout:
    """Takes runs from the two halves of `extent` in turn."""
    return cute.make_layout((run, 2, extent // (2 * run)), stride=(step, extent // 2 * step, run * step))


def source_index(gate_run: int, index: Int32, extent: Int32) -> Int32:
    return cute.crd2idx(index, _gate_order(gate_run, extent)) if gate_run else index


@dataclass(frozen=True)
class Feed(Handle):
    """Moves tiles of a tensor (rows or columns, k, batch)."""

    tile: SharedTile
    side: int  # 0: it spans the output's rows; 1: its columns
    k_tiles_per_tile: int = 1  # 0: one tile serves all of K
    whole_runs: bool = False  # the tensor's contiguous extent is a multiple of the tile's run
    sealed: bool = False  # no kernel still running can have written it, so it may be read before that one ends
    read_once: bool = False
    gate_run: int = 0  # mode 0 takes runs of this length from the tensor's two halves in turn
    trims: bool = False  # TMA loads a ragged tile in pieces: see `TmaLoad`
    granule: int = 0  # for scales, which are gathered: the lines that an entry of the tile stands for
    block: int = 1  # and those that an entry of the tensor stands for

    @property
    def piece(self) -> int:
        """The lines in each of a ragged tile's two pieces."""
        return round_up(self.tile.shape[0] // 2, _SWIZZLED_LINES)

    def allocate(self, memory: SharedMemory) -> "Feed":
        return replace(self, tile=self.tile.allocate(memory))

    def coord(self, work: Work, k: Int32) -> tuple[Any, Any, Any]:
        return work[self.side], k // self.k_tiles_per_tile if self.k_tiles_per_tile else 0, work.batch


def make_tma(op: Any, tensor: cute.Tensor, tile: SharedTile, whole_runs: bool = False, sharers: int = 1) -> tuple:
    """(atom, tensor of TMA coordinates). Whole runs become a mode of their own, so one box can span many."""
    if whole_runs:
        shape, stride = list(tensor.shape), list(tensor.stride)
        shape[tile.contiguous] = (tile.run, shape[tile.contiguous] // tile.run)
        stride[tile.contiguous] = (1, tile.run)
        tensor = cute.make_tensor(tensor.iterator, cute.make_layout(tuple(shape), stride=tuple(stride)))
    layout = cute.make_composed_layout(tile.swizzle(), 0, tile.layout())
    atom, coords = cpasync.make_tiled_tma_atom(op, tensor, layout, tile.shape, sharers)
    return atom, coords


class TmaLoad(NamedTuple):
    """TMA zeroes a line beyond the tensor's end far more slowly than it copies one. So a tile that reaches there comes
    in pieces, the last of which may overlap the one before. Its other lines stay stale, and feed no stored result.
    """

    whole: tuple
    piece: tuple | None
    lines: Any  # of the tensor


def _piece_tile(feed: Feed) -> SharedTile:
    return replace(feed.tile, shape=(feed.piece, feed.tile.run), stages=1)


def make_tma_load(feed: Feed, tensor: cute.Tensor, sharers: int) -> TmaLoad:
    op = cpasync.CopyBulkTensorTileG2SMulticastOp() if sharers > 1 else cpasync.CopyBulkTensorTileG2SOp()
    if feed.gate_run:
        lines = _gate_order(feed.gate_run, tensor.shape[0], tensor.stride[0])
        layout = cute.make_layout((lines.shape, *tensor.shape[1:]), stride=(lines.stride, *tensor.stride[1:]))
        whole = make_tma(op, cute.make_tensor(tensor.iterator, layout), feed.tile, sharers=sharers)
    else:
        whole = make_tma(op, tensor, feed.tile, feed.whole_runs, sharers)
    if not feed.trims:
        return TmaLoad(whole, None, None)
    return TmaLoad(whole, make_tma(op, tensor, _piece_tile(feed)), tensor.shape[0])


def moved(tma: tuple, origin: tuple) -> tuple:
    """With its tiles counted from the element at `origin`."""
    return tma[0], cute.domain_offset(origin, tma[1])


def partition_tma(tma: tuple, tile: SharedTile, stage: Any, coord: tuple, share: Any = 0, sharers: int = 1) -> tuple:
    """(shared, global) operands for `cute.copy`: this block's share of the tile at `coord`."""
    atom, coords = tma
    gTile = cute.group_modes(cute.local_tile(coords, tile.shape, (None, None, None)), 0, 2)  # (tile, *coord)
    sTile = cute.group_modes(tile.tensor(), 0, 2)  # (tile, stages)
    tSs, tSg = cpasync.tma_partition(atom, share, cute.make_layout(sharers), sTile, gTile)
    return tSs[None, stage], tSg[(None, *coord)]


def _share(feed: Feed, scheduler: Any) -> tuple[Any, int]:
    """This block's place among those that need the same tile, and their number."""
    sharers = scheduler.spec.multicast[1 - feed.side]
    return scheduler.place[1 - feed.side] if sharers > 1 else 0, sharers


def _pieces(feed: Feed, tma: TmaLoad, work: Work) -> tuple[Any, Int32, Int32]:
    """Whether the tile is ragged, and if so its pieces and the line where the last starts."""
    extent = feed.tile.shape[0]
    inside = cutlass.max(0, cutlass.min(tma.lines - work.first(feed.side, extent), extent))
    lines = (inside + _SWIZZLED_LINES - 1) & -_SWIZZLED_LINES
    ragged = lines <= extent - _SWIZZLED_LINES
    return ragged, Int32(Uint32(lines + feed.piece - 1) // feed.piece), cutlass.max(0, lines - feed.piece)


def tma_bytes(feed: Feed, tma: TmaLoad, work: Work) -> Any:
    """What `load_tma` delivers to a block, its sharers' part included."""
    if not feed.trims:
        return feed.tile.bytes
    ragged, count, _ = _pieces(feed, tma, work)
    return where(ragged, count * (feed.piece * feed.tile.shape[1] * feed.tile.item_bytes), Int32(feed.tile.bytes))


def _request(feed: Feed, tma: tuple, scheduler: Any, operands: tuple, barrier: Any) -> None:
    options = {"mcast_mask": Int16(scheduler.multicast_mask(feed.side))} if _share(feed, scheduler)[1] > 1 else {}
    if feed.read_once:
        options["cache_policy"] = Int64(_EVICT_FIRST)
    cute.copy(tma[0], operands[1], operands[0], tma_bar_ptr=barrier, **options)


def _whole(feed: Feed, tma: TmaLoad, scheduler: Any, work: Work, k: Int32, stage: Any) -> tuple:
    whole, coord = tma.whole, feed.coord(work, k)
    if work.narrows(feed.side):  # the lines past its width are the next tile's
        whole, coord = moved(whole, (work.first(feed.side, feed.tile.shape[0]), 0, 0)), (0, *coord[1:])
    return partition_tma(whole, feed.tile, stage, coord, *_share(feed, scheduler))


def _load_whole(feed: Feed, tma: TmaLoad, scheduler: Any, work: Work, k: Int32, stage: Int32, barrier: Any) -> None:
    _request(feed, tma.whole, scheduler, _whole(feed, tma, scheduler, work, k, stage), barrier)


def _load_piece(
    feed: Feed, tma: TmaLoad, scheduler: Any, work: Work, k: Int32, stage: Int32, barrier: Any, line: Int32
) -> None:
    assert tma.piece is not None
    tile = feed.tile
    piece = moved(tma.piece, (work.first(feed.side, tile.shape[0]) + line, 0, 0))
    runs = tile.shape[1] // tile.run
    for run in range(runs):
        offset = stage * tile.stage_bytes + (run * tile.shape[0] + line) * (tile.run * tile.item_bytes)
        target = replace(_piece_tile(feed), base=tile.base + cute.assume(offset, tile.align))
        _request(feed, piece, scheduler, partition_tma(piece, target, 0, (0, k * runs + run, work.batch)), barrier)


@cute.jit
def load_tma(feed: Feed, tma: TmaLoad, scheduler: Any, work: Work, k: Int32, stage: Int32, barrier: Any) -> None:
    """By a whole warp."""
    if cutlass.const_expr(feed.trims):
        ragged, count, last = _pieces(feed, tma, work)
        if ragged:
            share, sharers = _share(feed, scheduler)
            for first in cutlass.range_constexpr(0, ceil_div(feed.tile.shape[0], feed.piece), sharers):
                line = cutlass.min((first + share) * feed.piece, last)
                if first + share < count:
                    _load_piece(feed, tma, scheduler, work, k, stage, barrier, line)
        else:
            _load_whole(feed, tma, scheduler, work, k, stage, barrier)
    else:
        _load_whole(feed, tma, scheduler, work, k, stage, barrier)


def prefetch_tma(feed: Feed, tma: TmaLoad, scheduler: Any, work: Work, k: Int32) -> None:
    """Into L2 only."""
    cute.prefetch(tma.whole[0], _whole(feed, tma, scheduler, work, k, 0)[1])


@cute.jit
def gather(
    feed: Feed, tensor: cute.Tensor, work: Work, k: Int32, stage: Int32, thread: Int32, threads: cutlass.Constexpr
) -> None:
    """Scales (blocks of lines, runs of K) with any strides, one at a time. Past the tensor's end, the last repeats."""
    entries, runs = feed.tile.shape
    for first in cutlass.range_constexpr(0, entries * runs, threads):
        entry, run = (first + thread) % entries, (first + thread) // entries
        block = cutlass.min((work.first(feed.side, entries) + entry) * feed.granule // feed.block, tensor.shape[0] - 1)
        source = tensor.iterator + cute.crd2idx(
            (block, cutlass.min(k * runs + run, tensor.shape[1] - 1)), tensor.layout
        )
        if first + thread < entries * runs:
            ptx.copy_word_async(feed.tile.address(stage, (entry, run)), source.toint())


@cute.jit
def load_async(feed: Feed, tensor: cute.Tensor, work: Work, k: Int32, stage: Int32, threads: cutlass.Constexpr) -> None:
    """By all threads, 16 bytes at a time. Whatever lies outside the tensor becomes zero."""
    tile = feed.tile
    along, across = tile.contiguous, 1 - tile.contiguous
    vector = 16 // tile.item_bytes
    per_line, lines = tile.shape[along] // vector, tile.shape[across]
    *tile_coord, batch = feed.coord(work, k)
    thread = cute.arch.thread_idx()[0]
    start = tensor.iterator.toint() + Int64(batch) * tensor.stride[2] * tile.item_bytes
    pitch = tensor.stride[across] * tile.item_bytes
    for first in cutlass.range_constexpr(0, per_line * lines, threads):
        # Where every round of the threads covers whole lines, later rounds are the first at a fixed offset.
        fixed_lines = first // per_line if cutlass.const_expr(threads % per_line == 0) else 0
        index = thread + (first - fixed_lines * per_line)
        inner = (index % per_line * vector, index // per_line)
        position = tile_coord[along] * tile.shape[along] + inner[0]
        line = tile_coord[across] * lines + inner[1] + fixed_lines
        valid = cutlass.max(cutlass.min(tensor.shape[along] - position, vector), 0) * Int32(line < tensor.shape[across])
        source = start + Int64(source_index(feed.gate_run * along, line, tensor.shape[0])) * pitch
        source += Int64(source_index(feed.gate_run * across, position, tensor.shape[0])) * tile.item_bytes
        order = -1 if cutlass.const_expr(along) else 1
        target = tile.address(stage, inner[::order], (0, fixed_lines)[::order])
        if cutlass.const_expr(first + threads <= per_line * lines):
            ptx.copy_async(target, source, valid * tile.item_bytes)
        elif thread < per_line * lines - first:
            ptx.copy_async(target, source, valid * tile.item_bytes)
