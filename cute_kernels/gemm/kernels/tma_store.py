"""The fast way out of a persistent block: finished 16-bit values leave by TMA while the next tile is multiplied.

A store warp owns a staging tile. It fills it with the residual, lends it to the math warps, and stores what
they left there. A tile too large for the spare shared memory goes out in several rounds.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.cute.nvgpu import cpasync

from cute_kernels.device.convert import pack_pair, unpack_pair
from cute_kernels.device.handle import Handle
from cute_kernels.device.ring import Place, Ring
from cute_kernels.device.shared import SharedMemory, SharedTile
from cute_kernels.gemm.kernels.epilogue import finish
from cute_kernels.gemm.kernels.feed import contiguous_mode, make_tma, moved, partition_tma, prefetch_descriptors
from cute_kernels.gemm.kernels.mainloop import Mainloop
from cute_kernels.gemm.kernels.scheduler import Scheduler, Work
from cute_kernels.gemm.spec import Functor, KernelSpec

_STEPS = (8, 0), (0, 8)  # two FragCs side by side are one stmatrix


def staging_tile(spec: KernelSpec, out: cute.Tensor) -> SharedTile:
    shape = spec.out_tile[0], spec.out_tile[1] // spec.store_rounds
    along = contiguous_mode(out) or 0
    if shape[along] % 32:  # a swizzle would cut it into many narrow boxes, and such a pitch spreads over the banks
        return SharedTile(out.element_type, shape, along, shape[along], False)
    return SharedTile.for_mma(out.element_type, shape, along)


def _by_tiles(out: cute.Tensor, width: Int32) -> cute.Tensor:
    """(rows, a tile's columns, (tiles, batch)) of the tiles wholly inside. TMA then stops where a tile does."""
    (rows, columns, batches), steps = out.shape, out.stride
    shape = rows, width, (cutlass.max(columns // width, 1), batches)
    return cute.make_tensor(out.iterator, cute.make_layout(shape, stride=(*steps[:2], (width * steps[1], steps[2]))))


def make_store_tmas(spec: KernelSpec, out: cute.Tensor, residual: cute.Tensor | None, width: Int32 | None) -> tuple:
    tile, op = staging_tile(spec, out), cpasync.CopyBulkTensorTileS2GOp()
    load = None if residual is None else make_tma(cpasync.CopyBulkTensorTileG2SOp(), residual, tile)
    return make_tma(op, out, tile), None if width is None else make_tma(op, _by_tiles(out, width), tile), load


class TmaStore(Handle):
    """The bias must be a vector along the output's contiguous mode."""

    def __init__(
        self, spec: KernelSpec, functor: Functor, memory: SharedMemory, out: cute.Tensor, bias: Any, tmas: tuple
    ) -> None:
        self.spec, self.functor, self.bias = spec, functor, bias
        self.store_tma, self.narrow_tma, self.residual_tma = tmas
        self.columns = out.shape[1]
        self.tile = staging_tile(spec, out).allocate(memory)
        self.along = self.tile.contiguous
        length = spec.out_tile[self.along]
        self.sBias = cute.make_tensor(cute.recast_ptr(memory.take(4 * length, 16), dtype=Float32), length)
        # Each team's barriers, for the one staging tile.
        self.ring = Ring(memory, spec.teams, spec.team_warps, by_lanes=bias is not None)

    def partition(self, tma: tuple, work: Work, part: int) -> tuple:
        origin = 0, work.first(1, self.spec.out_tile[1]), 0
        return partition_tma(moved(tma, origin), self.tile, 0, (work.row, part, work.batch))

    def send(self, work: Work, part: int) -> None:
        cute.copy(self.store_tma[0], *self.partition(self.store_tma, work, part))

    @cute.jit
    def send_narrow(self, work: Work, part: int) -> None:
        if work.first(1, self.spec.out_tile[1]) + work.width <= self.columns:
            coord = work.row, part, (work.column, work.batch)
            cute.copy(self.narrow_tma[0], *partition_tma(self.narrow_tma, self.tile, 0, coord))
        else:
            self.send(work, part)

    @cute.jit
    def stage_bias(self, work: Work) -> None:
        length = self.spec.tile[self.along]
        for first in cutlass.range_constexpr(0, length, 32):
            index = cutlass.min(first + cute.arch.lane_idx(), length - 1)
            position = cutlass.min(work[self.along] * length + index, self.bias.shape[self.along] - 1)
            coord = (0, position, 0) if cutlass.const_expr(self.along) else (position, 0, 0)
            value = Float32(self.bias[coord])
            if first + cute.arch.lane_idx() < length:
                self.sBias[index] = value

    def place(self, turn: Int32, part: int) -> Place:
        """For a round of the block's tile number `turn`."""
        teams = self.spec.teams
        return Place(turn & teams - 1, ((turn >> teams - 1) * self.spec.store_rounds + part) & 1)

    def serve_round(self, place: Place, work: Work, part: int) -> None:
        if self.bias is not None and part == 0:
            self.stage_bias(work)
        self.ring.expect(place.stage, 0 if self.residual_tma is None else self.tile.bytes)
        cute.arch.sync_warp()
        if self.residual_tma is not None:
            shared, source = self.partition(self.residual_tma, work, part)
            cute.copy(self.residual_tma[0], source, shared, tma_bar_ptr=self.ring.full + place.stage)
        self.ring.wait_empty(Place(place.stage, place.lap ^ 1))
        (self.send if work.width is None else self.send_narrow)(work, part)
        cute.arch.cp_async_bulk_commit_group()
        cute.arch.cp_async_bulk_wait_group(0, read=True)
        cute.arch.sync_warp()

    @cute.jit
    def serve(self, scheduler: Scheduler) -> None:
        """The store warp's whole life."""
        prefetch_descriptors(self.store_tma, self.narrow_tma)
        cute.arch.griddepcontrol_wait()
        for turn in cutlass.range(scheduler.stored, unroll=1):
            work = scheduler.tile(scheduler.first + turn * scheduler.step)
            for part in cutlass.range_constexpr(self.spec.store_rounds):
                self.serve_round(self.place(turn, part), work, part)

    def finish_block(self, mainloop: Mainloop, row_tile: int, column: int) -> list[Int32]:
        """The words of two FragCs from this column of the tile on, or of one where a round ends with it."""
        count = min(16, self.tile.shape[1] - column % self.tile.shape[1]) // 2
        residual: list[Any] = [None] * count
        if self.residual_tma is not None:
            offset = row_tile * mainloop.row_step, column % self.tile.shape[1]
            words = self.tile.load_matrices(0, mainloop.origin[:2], offset, _STEPS, count // 2)
            residual = [value for word in words for value in unpack_pair(word, self.tile.dtype)]
        first = cute.assume(mainloop.thread_layout()[0][self.along], divby=1 + self.along)
        results = []
        for index in range(count):
            place, value = [row_tile, column // 8 + index // 4], index % 4
            if self.spec.gated:  # a FragC of gates, then the FragC that they gate
                place[self.spec.weight_side] = 2 * place[self.spec.weight_side] + 1
                residual[index] = mainloop.fragment(*place).values[value]
                place[self.spec.weight_side] -= 1
            fragment = mainloop.fragment(*place)
            corner = row_tile * mainloop.row_step, column + index // 4 * 8
            position = corner[self.along] + fragment.coord(0, value)[self.along]
            bias = None if self.bias is None else cute.domain_offset(first, self.sBias)[position]
            results.append(finish(self.functor, fragment.values[value], bias, residual[index]))
        return [pack_pair(results[i], results[i + 1], self.tile.dtype) for i in range(0, count, 2)]

    def run(self, mainloop: Mainloop, work: Work, turn: Int32) -> None:
        """By all of a team's warps, for the block's tile number `turn`."""
        width = self.tile.shape[1]
        fold = self.spec.tile[0] // self.spec.out_tile[0]
        origin = mainloop.origin[0] // fold, 0
        blocks = [
            (row_tile, column) for row_tile in range(mainloop.row_tiles // fold) for column in range(0, width, 16)
        ]
        for start in range(0, self.spec.out_tile[1], width):
            # Where the staging tile brings nothing, the arithmetic overlaps the previous round's store.
            brings = self.residual_tma is not None or start == 0
            ready = [] if brings else [self.finish_block(mainloop, i, start + column) for i, column in blocks]
            self.ring.wait_full(self.place(turn, start // width))
            for index, (row_tile, column) in enumerate(blocks):
                words = self.finish_block(mainloop, row_tile, start + column) if brings else ready[index]
                self.tile.store_matrices(origin, (row_tile * mainloop.row_step, column), _STEPS, words)
            cute.arch.fence_proxy("async.shared", space="cta")
            cute.arch.sync_warp()
            self.ring.release(self.place(turn, 0).stage)
