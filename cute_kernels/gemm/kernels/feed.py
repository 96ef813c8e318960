"""An operand's way from global into shared memory, by TMA or by cp.async."""

from dataclasses import dataclass, replace
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int16, Int32, Int64
from cutlass.cute.nvgpu import cpasync

from cute_kernels.device import ptx
from cute_kernels.device.handle import Handle
from cute_kernels.device.shared import SharedMemory, SharedTile

_EVICT_FIRST = 0x12F0000000000000  # what `createpolicy.fractional.L2::evict_first` gives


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
    granule: int = 0  # for scales, which are gathered: the lines that an entry of the tile stands for
    block: int = 1  # and those that an entry of the tensor stands for

    def allocate(self, memory: SharedMemory) -> "Feed":
        return replace(self, tile=self.tile.allocate(memory))

    def coord(self, work: tuple[Int32, Int32, Int32], k: Int32) -> tuple[Any, Any, Any]:
        return work[self.side], k // self.k_tiles_per_tile if self.k_tiles_per_tile else 0, work[2]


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


def make_tma_load(feed: Feed, tensor: cute.Tensor, sharers: int) -> tuple:
    op = cpasync.CopyBulkTensorTileG2SMulticastOp() if sharers > 1 else cpasync.CopyBulkTensorTileG2SOp()
    if not feed.gate_run:
        return make_tma(op, tensor, feed.tile, feed.whole_runs, sharers)
    lines = _gate_order(feed.gate_run, tensor.shape[0], tensor.stride[0])
    layout = cute.make_layout((lines.shape, *tensor.shape[1:]), stride=(lines.stride, *tensor.stride[1:]))
    return make_tma(op, cute.make_tensor(tensor.iterator, layout), feed.tile, sharers=sharers)


def partition_tma(tma: tuple, tile: SharedTile, stage: Any, coord: tuple, share: Any = 0, sharers: int = 1) -> tuple:
    """(shared, global) operands for `cute.copy`: this block's share of the tile at `coord`."""
    atom, coords = tma
    gTile = cute.group_modes(cute.local_tile(coords, tile.shape, (None, None, None)), 0, 2)  # (tile, *coord)
    sTile = cute.group_modes(tile.tensor(), 0, 2)  # (tile, stages)
    tSs, tSg = cpasync.tma_partition(atom, share, cute.make_layout(sharers), sTile, gTile)
    return tSs[None, stage], tSg[(None, *coord)]


def _own_share(feed: Feed, tma: tuple, scheduler: Any, work: tuple, k: Int32, stage: Any) -> tuple:
    sharers = scheduler.spec.multicast[1 - feed.side]
    share = scheduler.place[1 - feed.side] if sharers > 1 else 0
    return *partition_tma(tma, feed.tile, stage, feed.coord(work, k), share, sharers), sharers


def load_tma(feed: Feed, tma: tuple, scheduler: Any, work: tuple, k: Int32, stage: Int32, barrier: Any) -> None:
    """By a whole warp."""
    shared, source, sharers = _own_share(feed, tma, scheduler, work, k, stage)
    options = {"mcast_mask": Int16(scheduler.multicast_mask(feed.side))} if sharers > 1 else {}
    if feed.read_once:
        options["cache_policy"] = Int64(_EVICT_FIRST)
    cute.copy(tma[0], source, shared, tma_bar_ptr=barrier, **options)


def prefetch_tma(feed: Feed, tma: tuple, scheduler: Any, work: tuple, k: Int32) -> None:
    """Into L2 only."""
    cute.prefetch(tma[0], _own_share(feed, tma, scheduler, work, k, 0)[1])


@cute.jit
def gather(
    feed: Feed, tensor: cute.Tensor, work: tuple, k: Int32, stage: Int32, thread: Int32, threads: cutlass.Constexpr
) -> None:
    """Scales (blocks of lines, runs of K) with any strides, one at a time. Past the tensor's end, the last repeats."""
    entries, runs = feed.tile.shape
    for first in cutlass.range_constexpr(0, entries * runs, threads):
        entry, run = (first + thread) % entries, (first + thread) // entries
        block = cutlass.min((work[feed.side] * entries + entry) * feed.granule // feed.block, tensor.shape[0] - 1)
        source = tensor.iterator + cute.crd2idx(
            (block, cutlass.min(k * runs + run, tensor.shape[1] - 1)), tensor.layout
        )
        if first + thread < entries * runs:
            ptx.copy_word_async(feed.tile.address(stage, (entry, run)), source.toint())


@cute.jit
def load_async(
    feed: Feed, tensor: cute.Tensor, work: tuple, k: Int32, stage: Int32, threads: cutlass.Constexpr
) -> None:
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
