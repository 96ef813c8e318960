"""Which tiles of the output, and which part of K, a block works on."""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Uint32

from cute_kernels.device.functors import where
from cute_kernels.device.handle import Handle
from cute_kernels.gemm.spec import KernelSpec

_TURN_BARRIERS = 2  # and the next


def _count(first: Int32, end: Int32, step: Int32) -> Int32:
    """The length of that range, where `first` is below `end + step`."""
    return Int32(Uint32(end - first + step - 1) // Uint32(step))


class Extent(NamedTuple):
    """A product's size at run time."""

    row_units: Int32  # a unit is the tiles of one multicast cluster
    column_units: Int32
    batches: Int32
    k_tiles: Int32
    band: Int32  # units are taken in bands of this many rows, so that blocks running together share L2 lines
    tail: Int32  # with stream-K, the tiles of K that a helper takes from a block of the last wave
    width: Int32 | None  # the columns that each tile takes, if the kernel has a choice

    @staticmethod
    def of(spec: KernelSpec, b: cute.Tensor, shape: tuple[Any, Any], band: Int32, tail: Int32) -> "Extent":
        rows, columns = (cute.ceil_div(shape[mode], spec.out_tile[mode] * spec.multicast[mode]) for mode in (0, 1))
        width = spec.width_for(shape[1], columns * spec.multicast[1], cutlass.max) if spec.spare_columns else None
        return Extent(rows, columns, b.shape[2], cute.ceil_div(b.shape[1], spec.tile[2]), band, tail, width)

    def units(self) -> Int32:
        return self.row_units * self.column_units * self.batches


class Work(NamedTuple):
    """A tile of the output."""

    row: Int32  # among the tiles, like `column`
    column: Int32
    batch: Int32
    width: Any  # see `Extent`

    def narrows(self, side: int) -> bool:
        return side == 1 and self.width is not None

    def span(self, side: int, extent: int) -> Any:
        """Its number of rows or columns, where a whole tile has `extent` of them."""
        return self.width if self.narrows(side) else extent

    def first(self, side: int, extent: int) -> Int32:
        """The first of those."""
        return (self.row, self.column)[side] * self.span(side, extent)


class Job(NamedTuple):
    """One run of a main loop: over all of a block's K, or over its head or its tail."""

    unit: Int32
    work: Work
    k_begin: Int32
    k_end: Int32
    head: Any = False
    tail: Any = False


class Scheduler(Handle):
    """The grid's x runs over units and the blocks in a unit; its y runs over the parts of K.

    A block has `jobs` jobs, and stores the tiles of the first `stored`. With stream-K, a block that `owns` a unit of
    the last wave ends with its head, and the other blocks end with the tails.
    """

    def __init__(self, spec: KernelSpec, extent: Extent) -> None:
        self.spec, self.extent = spec, extent
        self.peers = spec.multicast[0] * spec.multicast[1]
        block, self.part, _ = cute.arch.block_idx()
        blocks, self.parts, _ = cute.arch.grid_dim()
        if spec.cluster_parts > 1:
            self.parts = spec.cluster_parts
        elif spec.store_rounds or spec.stream_k:
            self.part, self.parts = 0, 1
        self.first, self.step, self.end = block // self.peers, blocks // self.peers, extent.units()
        self.peer = block % self.peers
        self.place = self.peer % spec.multicast[0], self.peer // spec.multicast[0]
        self.first_peer = self.part * self.peers if spec.cluster_parts > 1 else Int32(0)
        share, rest = (
            Int32(Uint32(extent.k_tiles) // Uint32(self.parts)),
            Int32(Uint32(extent.k_tiles) % Uint32(self.parts)),
        )
        self.k_begin = self.part * share + cutlass.min(self.part, rest)
        self.k_end = self.k_begin + share + Int32(self.part < rest)
        if spec.stream_k:  # helpers start first
            self.first = self.step - 1 - self.first
        self.jobs = self.stored = _count(self.first, self.end, self.step) if spec.store_rounds else Int32(1)
        if spec.stream_k:
            self.waves = Int32(Uint32(self.end) // Uint32(self.step)) if spec.store_rounds else Int32(0)
            self.owners = self.end - self.waves * self.step
            self.owns = self.first < self.owners
            self.stored = self.waves + Int32(self.owns)
            tails = _count(self.first - self.owners, self.owners, self.step - self.owners)
            self.jobs = self.stored + where(self.owns, 0, tails)

    def job(self, index: Int32) -> Job:
        """An owner's job number `jobs` is its own tail."""
        unit = self.first + index * self.step
        if not self.spec.stream_k:
            return Job(unit, self.tile(unit), self.k_begin, self.k_end)
        head, tail = self.owns & (index == self.waves), index >= self.stored
        unit = where(tail, unit - where(self.owns, self.step, (index - self.waves + 1) * self.owners), unit)
        cut = self.k_end - self.extent.tail
        return Job(unit, self.tile(unit), where(tail, cut, self.k_begin), where(head, cut, self.k_end), head, tail)

    def shared_index(self, job: Job) -> Int32:
        """Among the last wave's tiles."""
        return (job.unit - self.waves * self.step) * self.peers + self.peer

    def tile(self, unit: Int32) -> Work:
        extent = self.extent
        rows, columns, band = Uint32(extent.row_units), Uint32(extent.column_units), Uint32(extent.band)
        batch, index = Uint32(unit) // (rows * columns), Uint32(unit) % (rows * columns)
        top, index = index // (band * columns) * band, index % (band * columns)
        height = cutlass.min(band, rows - top)
        row, column = Int32(top + index % height), Int32(index // height)
        multicast = self.spec.multicast
        return Work(
            row * multicast[0] + self.place[0], column * multicast[1] + self.place[1], Int32(batch), extent.width
        )

    def output_batch(self, batch: Int32) -> Int32:
        """Parts of K that no cluster sums each go to a batch of their own."""
        return batch if self.spec.cluster_parts > 1 else batch * self.parts + self.part

    def multicast_mask(self, side: int) -> Int32:
        """The cluster ranks that need the same tile of the operand that spans mode `side`."""
        steps = 1, self.spec.multicast[0]
        sharers = sum(1 << (i * steps[1 - side]) for i in range(self.spec.multicast[1 - side]))
        return Int32(sharers) << (self.first_peer + self.place[side] * steps[side])


class Turns(Handle):
    """Two teams of math warps take a block's tiles in turn, so that one multiplies while the other stores."""

    def __init__(self, spec: KernelSpec) -> None:
        self.shared, self.threads = spec.teams > 1, 32 * spec.math_warps
        self.team = cute.arch.make_warp_uniform(cute.arch.warp_idx() // spec.team_warps) if self.shared else Int32(0)
        self.awaited = cute.make_rmem_tensor(1, Int32)

    @cute.jit
    def take(self, after_another: Boolean, before_another: Boolean) -> None:
        if cutlass.const_expr(self.shared):
            self.awaited[0] = Int32(before_another)
            if after_another:
                cute.arch.barrier(barrier_id=_TURN_BARRIERS + self.team, number_of_threads=self.threads)

    @cute.jit
    def pass_on(self) -> None:
        if cutlass.const_expr(self.shared):
            if self.awaited[0] != 0:
                cute.arch.barrier_arrive(barrier_id=_TURN_BARRIERS + 1 - self.team, number_of_threads=self.threads)
