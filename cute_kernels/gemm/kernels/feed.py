"""An operand's way from global into shared memory, by TMA or by cp.async."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int16, Int32, Int64, Uint32
from cutlass.cute.nvgpu import cpasync

from cute_kernels.device import ptx
from cute_kernels.device.box import Box, load_box, prefetch_box
from cute_kernels.device.handle import Handle
from cute_kernels.device.shared import SharedMemory, SharedTile
from cute_kernels.gemm.kernels.scheduler import Work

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
    trims: bool = False  # TMA loads only the lines that a tile has: see `TmaLoad`
    granule: int = 0  # for scales, which are gathered: the lines that an entry of the tile stands for
    block: int = 1  # and those that an entry of the tensor stands for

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
    """TMA zeroes a line beyond the tensor's end far more slowly than it copies one. So the last tile, and a narrowed
    one, come by boxes of just their height. Their other lines stay stale, and feed no stored result.
    """

    whole: tuple
    last: Box | None = None
    narrow: Box | None = None
    lines: Any = None  # of the tensor


def _box_height(lines: Int32, sharers: int) -> Int32:
    """Two sharers load a half each. The halves start where the swizzle does, so they may overlap."""
    return lines if sharers == 1 else (lines + 2 * _SWIZZLED_LINES - 1) // (2 * _SWIZZLED_LINES) * _SWIZZLED_LINES


def make_tma_load(feed: Feed, tensor: cute.Tensor, sharers: int, width: Int32 | None) -> TmaLoad:
    op = cpasync.CopyBulkTensorTileG2SMulticastOp() if sharers > 1 else cpasync.CopyBulkTensorTileG2SOp()
    if feed.gate_run:
        lines = _gate_order(feed.gate_run, tensor.shape[0], tensor.stride[0])
        layout = cute.make_layout((lines.shape, *tensor.shape[1:]), stride=(lines.stride, *tensor.stride[1:]))
        whole = make_tma(op, cute.make_tensor(tensor.iterator, layout), feed.tile, sharers=sharers)
    else:
        whole = make_tma(op, tensor, feed.tile, feed.whole_runs, sharers)
    if not feed.trims:
        return TmaLoad(whole)

    def box(lines: Int32) -> Box:
        return Box.of(tensor, _box_height(lines, sharers), feed.tile.run)

    work = Work(0, 0, 0, width)
    last = (tensor.shape[0] - 1) % work.span(feed.side, feed.tile.shape[0]) + 1
    return TmaLoad(whole, box(last), box(width) if work.narrows(feed.side) else None, tensor.shape[0])


def prefetch_descriptors(*tmas: tuple | Box | None) -> None:
    for tma in filter(None, tmas):
        if isinstance(tma, Box):
            prefetch_box(tma.address())
        else:
            cpasync.prefetch_descriptor(tma[0])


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


def tile_lines(feed: Feed, tma: TmaLoad, work: Work) -> Int32 | None:
    """None if the feed loads whole tiles."""
    if not feed.trims:
        return None
    extent = feed.tile.shape[0]
    inside = cutlass.max(0, tma.lines - work.first(feed.side, extent))
    return ptx.pinned(cutlass.min(inside, work.span(feed.side, extent)))


def tma_bytes(feed: Feed, scheduler: Any, lines: Int32 | None) -> Any:
    """What `load_tma` delivers to a block, its sharers' part included."""
    if lines is None:
        return feed.tile.bytes
    sharers = _share(feed, scheduler)[1]
    return _box_height(lines, sharers) * (sharers * feed.tile.shape[1] * feed.tile.item_bytes)


def _whole(feed: Feed, tma: TmaLoad, scheduler: Any, work: Work, k: Int32, stage: Any) -> tuple:
    whole, coord = tma.whole, feed.coord(work, k)
    if work.narrows(feed.side):  # the lines past its width are the next tile's
        whole, coord = moved(whole, (work.first(feed.side, feed.tile.shape[0]), 0, 0)), (0, *coord[1:])
    return partition_tma(whole, feed.tile, stage, coord, *_share(feed, scheduler))


def _load_whole(feed: Feed, tma: TmaLoad, scheduler: Any, work: Work, k: Int32, stage: Int32, barrier: Any) -> None:
    options = {"mcast_mask": Int16(scheduler.multicast_mask(feed.side))} if _share(feed, scheduler)[1] > 1 else {}
    if feed.read_once:
        options["cache_policy"] = Int64(_EVICT_FIRST)
    shared, source = _whole(feed, tma, scheduler, work, k, stage)
    cute.copy(tma.whole[0], source, shared, tma_bar_ptr=barrier, **options)


def _load_short(
    feed: Feed, tma: TmaLoad, scheduler: Any, work: Work, lines: Int32, k: Int32, stage: Int32, barrier: Any
) -> None:
    assert tma.last is not None
    tile, box = feed.tile, tma.last.address()
    if tma.narrow is not None:
        box = Int64(cutlass.select_(lines < work.width, box, tma.narrow.address()))
    share, sharers = _share(feed, scheduler)
    line = share * (((lines + _SWIZZLED_LINES - 1) & -_SWIZZLED_LINES) - _box_height(lines, sharers))
    mask = scheduler.multicast_mask(feed.side) if sharers > 1 else None
    for start in range(0, tile.shape[1], tile.run):
        target = tile.address(stage, (line, 0), (0, start))
        origin = work.first(feed.side, tile.shape[0]) + line, k * tile.shape[1] + start, work.batch
        load_box(box, target, Int32(barrier.toint()), origin, mask, _EVICT_FIRST if feed.read_once else None)


@cute.jit
def load_tma(
    feed: Feed, tma: TmaLoad, scheduler: Any, work: Work, lines: Any, k: Int32, stage: Int32, barrier: Any
) -> None:
    """By a whole warp. `lines` is from `tile_lines`."""
    if cutlass.const_expr(lines is None):
        _load_whole(feed, tma, scheduler, work, k, stage, barrier)
    elif lines == feed.tile.shape[0]:
        _load_whole(feed, tma, scheduler, work, k, stage, barrier)
    elif lines > 0:
        _load_short(feed, tma, scheduler, work, lines, k, stage, barrier)


def prefetch_tma(feed: Feed, tma: TmaLoad, scheduler: Any, work: Work, k: Int32) -> None:
    """Into L2 only."""
    cute.prefetch(tma.whole[0], _whole(feed, tma, scheduler, work, k, 0)[1])


def gather_sources(feed: Feed, tensor: cute.Tensor, work: Work, thread: Int32, threads: int) -> list[Int64]:
    """Of scales (blocks of lines, runs of K) with any strides: where this thread's are for the first run.

    Past the tensor's end, the last repeats.
    """
    entries = feed.tile.shape[0]
    lines = [(work.first(feed.side, entries) + first + thread) * feed.granule for first in range(0, entries, threads)]
    blocks = [cutlass.min(line // feed.block, tensor.shape[0] - 1) for line in lines]
    return [ptx.pinned(Int64(tensor[block, None].iterator.toint())) for block in blocks]


@cute.jit
def gather(
    feed: Feed, tensor: cute.Tensor, sources: list, k: Int32, stage: Int32, thread: Int32, threads: cutlass.Constexpr
) -> None:
    """One scale at a time, from `gather_sources`."""
    entries, runs = feed.tile.shape
    for run in cutlass.range_constexpr(runs):
        index = cutlass.min(k * runs + run, tensor.shape[1] - 1) if cutlass.const_expr(run) else k * runs
        offset = Int64(Uint32(index)) * (tensor.stride[1] * feed.tile.item_bytes)
        for first in cutlass.range_constexpr(0, entries, threads):
            target, source = feed.tile.address(stage, (thread, 0), (first, run)), sources[first // threads] + offset
            if cutlass.const_expr(first + threads <= entries):
                ptx.copy_word_async(target, source)
            elif thread < entries - first:
                ptx.copy_word_async(target, source)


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
