"""Reduces the last mode but one. A block takes a strip of columns, and its threads lie on several rows."""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from cute_kernels.device.dependent import follow_previous_kernel
from cute_kernels.device.handle import Handle
from cute_kernels.device.reductions import Board, lane_reduce, warp_reduce
from cute_kernels.rows.kernels.along_rows import Totals
from cute_kernels.rows.kernels.operands import Chunk, coordinate, index_type, pieces, shape_of
from cute_kernels.rows.spec import RowSpec


def strip_grid(spec: RowSpec, source: cute.Tensor, parts: Int32) -> tuple[Any, ...]:
    """Of blocks. Where a block has one line of threads, a strip is one chunk wide and this is a grid of threads."""
    *batch, _, columns = shape_of(source)
    return (
        *batch,
        parts,
        pieces(columns, spec.tiling.vector * (spec.tiling.threads if spec.tiling.lines > 1 else 1)),
    )


class Strip(Handle):
    def __init__(self, spec: RowSpec, source: cute.Tensor, parts: Int32) -> None:
        self.tiling, self.index = spec.tiling, index_type(spec.wide)
        self.rows, self.columns = (self.index(extent) for extent in shape_of(source)[-2:])
        self.line, self.thread = coordinate(Int32(cute.arch.thread_idx()[0]), (None, spec.tiling.threads))
        block, grid = self.index(cute.arch.block_idx()[0]), strip_grid(spec, source, parts)
        if spec.tiling.lines > 1:
            *self.batch, self.part, strip = coordinate(block, grid)
            chunk = strip * spec.tiling.threads + self.thread
        else:
            *self.batch, self.part, chunk = coordinate(block * spec.tiling.threads + self.thread, grid)
        self.valid = (self.batch[0] < shape_of(source)[0]) & (chunk * spec.tiling.vector < self.columns)
        # A last chunk that would overhang moves left, and repeats some columns of its neighbour.
        self.column = self.index(cutlass.min(chunk * spec.tiling.vector, self.columns - spec.tiling.vector))
        self.bands = Int32(pieces(self.rows, spec.tiling.lines * spec.tiling.chunks))

    def chunks(self, band: Int32) -> list[Chunk]:
        first = self.index(band) * (self.tiling.chunks * self.tiling.lines) + self.line
        rows = [first + i * self.tiling.lines for i in range(self.tiling.chunks)]
        valid = [self.valid & (row < self.rows) for row in rows]
        return [
            Chunk((*self.batch, r), v, self.column, 0, self.tiling.vector, v) for r, v in zip(rows, valid, strict=True)
        ]

    def store(self, totals: Totals) -> None:
        vector, threads, row = self.tiling.vector, self.tiling.threads, (*self.batch, self.part)
        column, valid = self.column, self.valid
        states = [totals.state(lane) for lane in range(vector)]
        if self.tiling.lines == 1:
            return totals.store(Chunk(row, valid, column, 0, vector, valid), states)
        warp, lane = coordinate(Int32(cute.arch.thread_idx()[0]), (None, 32))
        warps = self.tiling.block // 32
        board = Board(states[0], warps * vector * threads)
        for i, state in enumerate(states):
            board.write(
                (warp * vector + i) * threads + lane, warp_reduce(state, totals.merge, stride=threads), lane < threads
            )
        cute.arch.sync_threads()
        slot = (self.line & vector - 1) * threads + self.thread  # each of the first lines finishes a lane
        total = lane_reduce([board.read(slot + i * vector * threads) for i in range(warps)], totals.merge)
        valid &= self.line < vector
        return totals.store(Chunk(row, valid, column + self.line, 0, 1, valid), [total])


@cute.kernel
def reduce_columns_kernel(spec: cutlass.Constexpr, parts: Int32, operands: Any) -> None:
    """The outputs have a row for each part."""
    strip, totals = Strip(spec, operands[0], parts), Totals(spec, operands, spec.tiling.vector)
    follow_previous_kernel(spec.dependent_launch)
    for band in cutlass.range(Int32(strip.part), strip.bands, parts, unroll=1):
        totals.add(strip.chunks(band))
    strip.store(totals)
