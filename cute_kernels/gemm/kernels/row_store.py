"""The general way out of a block: fp32 partial sums meet in shared memory and leave in coalesced rows.

It sums the parts of K that different warps and different blocks of a cluster hold, always in the same
order, and it takes any output dtype, stride and alignment. Each block of a cluster finishes a share of the
tile, and the others send it their sums for that share.
"""

import functools
import itertools
import operator
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from cute_kernels.device import ptx
from cute_kernels.device.handle import Handle
from cute_kernels.device.ring import Place, Ring
from cute_kernels.device.shared import SharedMemory
from cute_kernels.gemm.kernels.epilogue import Coord3, Epilogue
from cute_kernels.gemm.kernels.mainloop import Mainloop
from cute_kernels.gemm.kernels.scheduler import Scheduler, Work
from cute_kernels.runtime.views import ceil_div

_MATH_BARRIER = 1


class RowStore(Handle):
    """An item is `vector` neighbouring outputs."""

    def __init__(self, scheduler: Scheduler, epilogue: Epilogue, memory: SharedMemory) -> None:
        self.scheduler, self.epilogue, self.spec = scheduler, epilogue, scheduler.spec
        self.base = cute.recast_ptr(memory.base, dtype=Float32)
        rows, columns = self.spec.tile[0], self.spec.padded_columns
        # The padding spreads a FragC's stores over all banks.
        self.strides = (columns + 8, 1) if epilogue.along else (1, rows + 4)
        self.part_size = rows * self.strides[0] if epilogue.along else columns * self.strides[1]
        self.threads, self.parts = 32 * self.spec.math_warps, self.spec.cluster_parts
        self.per_line = self.spec.out_tile[epilogue.along] // epilogue.vector
        self.items = self.per_line * self.spec.out_tile[1 - epilogue.along]
        self.share, self.halves = ceil_div(self.items, self.parts), 1 + self.spec.gated
        self.unroll = min(4 // self.halves, ceil_div(self.share, self.threads))
        self.ring: Any = Ring(memory, 1, 1) if self.parts > 1 else None  # full when the others' sums are here

    def offset(self, coord: tuple[Any, Any]) -> Any:
        return coord[0] * self.strides[0] + coord[1] * self.strides[1]

    def deposit(self, mainloop: Mainloop) -> None:
        first, modes = mainloop.thread_layout()
        layout = cute.make_layout(tuple(n for n, _ in modes), stride=tuple(self.offset(step) for _, step in modes))
        start = self.offset(first) + mainloop.warp[2] * self.part_size
        pointer = self.base + cute.assume(start, divby=layout.shape[0] if layout.stride[0] == 1 else 1)
        source = cute.make_tensor(mainloop.accumulators.iterator, cute.make_layout(layout.shape))
        cute.autovec_copy(source, cute.make_tensor(pointer, layout))

    def place(self, item: Int32) -> tuple[Int32, Int32]:
        """In the tile. Items past its end repeat the last one."""
        item = cutlass.Uint32(cutlass.min(item, self.items - 1))
        position, line = Int32(item % self.per_line) * self.epilogue.vector, Int32(item // self.per_line)
        return (line, position) if self.epilogue.along else (position, line)

    def own_sums(self, item: Int32, half: int) -> list[Int32]:
        """Where this block's warps left an item's sums, or for `half` 1, those that it gates."""
        place, side, run = list(self.place(item)), self.spec.weight_side, self.spec.gate_run
        if self.spec.gated:
            place[side] += (place[side] // run + half) * run
        first = Int32(self.base.toint()) + 4 * self.offset((place[0], place[1]))
        return [first + 4 * self.part_size * part for part in range(self.spec.warps[2])]

    def inbox(self, sender: int, index: Int32, half: int) -> Int32:
        """Where the sums for an item of a block's share arrive. Senders count from 1."""
        slot = ((sender - 1) * self.halves + half) * self.share + cutlass.min(index, self.share - 1)
        return Int32(self.base.toint()) + self.spec.deposit_bytes + 4 * self.epilogue.vector * slot

    def total(self, addresses: list[Int32]) -> list[Float32]:
        parts = [[word.bitcast(Float32) for word in ptx.load_shared(at, self.epilogue.vector)] for at in addresses]
        return [functools.reduce(operator.add, values) for values in zip(*parts, strict=True)]

    def indices(self, first: Int32) -> list[Int32]:
        return [first + i * self.threads for i in range(self.unroll)]

    def send(self, first: Int32) -> None:
        scheduler, pieces = self.scheduler, list(itertools.product(self.indices(first), range(self.halves)))
        for step in range(1, self.parts):
            part = scheduler.part + step
            part -= Int32(part >= self.parts) * self.parts
            rank = part * scheduler.peers + scheduler.peer
            sums = [self.total(self.own_sums(part * self.share + index, half)) for index, half in pieces]
            for (index, half), values in zip(pieces, sums, strict=True):
                target, barrier = self.inbox(step, index, half), Int32(self.ring.full.toint())
                ptx.send_to_peer(rank, target, values, barrier, index < self.share)

    def item(self, index: Int32) -> Int32:
        return self.scheduler.part * self.share + index if self.parts > 1 else index

    def coord(self, work: Work, index: Int32) -> Coord3:
        """In the output, and outside it for an index past the end of this block's share."""
        row, column = self.place(self.item(index))
        inside = (index < self.share) & (self.item(index) < self.items)
        if work.width is not None:
            inside &= column < work.width
        row = Int32(cutlass.select_(inside, work.first(0, self.spec.out_tile[0]) + row, self.epilogue.out.shape[0]))
        return row, work.first(1, self.spec.out_tile[1]) + column, self.scheduler.output_batch(work.batch)

    def prepare(self, work: Work) -> None:
        """Before the main loop."""
        self.epilogue.prefetch(self.coord(work, cute.arch.thread_idx()[0]))

    def finish(self, work: Work, first: Int32) -> None:
        indices = self.indices(first)
        fetched = [self.epilogue.fetch(self.coord(work, index)) for index in indices]
        if self.parts > 1:
            self.ring.wait_full(Place(0, 0))

        def sums(index: Int32, half: int) -> list[Float32]:
            received = [self.inbox(sender, index, half) for sender in range(1, self.parts)]
            return self.total(self.own_sums(self.item(index), half) + received)

        totals = [[sums(index, half) for half in range(self.halves)] for index in indices]
        for index, (values, *up), (bias, residual) in zip(indices, totals, fetched, strict=True):
            self.epilogue.store(self.coord(work, index), values, (bias, up[0] if up else residual))

    @cute.jit
    def run(self, mainloop: Mainloop, work: Work, turn: Any) -> None:
        """By all math warps. The block's other warps must call `stand_by`."""
        thread, stride = cute.arch.thread_idx()[0], self.threads * self.unroll
        cute.arch.barrier(barrier_id=_MATH_BARRIER, number_of_threads=self.threads)  # the stages are free now
        self.stand_by()
        self.deposit(mainloop)
        cute.arch.barrier(barrier_id=_MATH_BARRIER, number_of_threads=self.threads)
        if cutlass.const_expr(self.parts > 1):
            if cute.arch.warp_idx() == 0:
                self.ring.expect(0, 4 * self.epilogue.vector * self.share * self.halves * (self.parts - 1))
            cute.arch.cluster_wait()
            for first in cutlass.range(0, self.share, stride, unroll=1):
                self.send(first + thread)
        for first in cutlass.range(0, self.share, stride, unroll=1):
            self.finish(work, first + thread)

    def stand_by(self) -> None:
        """Tells the cluster that this warp has no more use for the stages."""
        if self.parts > 1:
            cute.arch.sync_warp()
            cute.arch.cluster_arrive_relaxed()
