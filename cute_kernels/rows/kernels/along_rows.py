"""The kernels whose threads lie along rows: maps, rows that stay in registers, and reductions of rows of any length."""

import functools
from collections.abc import Sequence
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from cute_kernels.device import ptx
from cute_kernels.device.dependent import follow_previous_kernel
from cute_kernels.device.handle import Handle
from cute_kernels.device.reductions import Team
from cute_kernels.rows.kernels import lockstep
from cute_kernels.rows.kernels.operands import (
    Chunk,
    coordinate,
    index_type,
    item_bytes,
    pick,
    pieces,
    row_address,
    shape_of,
    write_values,
)
from cute_kernels.rows.spec import RowSpec


class Row(Handle):
    """This thread's row, whose tiles of `span` chunks are dealt out to `parts` blocks.

    Chunks are aligned in the leader. In a ragged row, the elements ahead of the first and behind the last go to the
    first tile's threads one by one.
    """

    def __init__(self, spec: RowSpec, leader: cute.Tensor, parts: Any) -> None:
        self.tiling = tiling = spec.tiling
        self.index = index = index_type(spec.wide)
        line, self.thread = coordinate(Int32(cute.arch.thread_idx()[0]), (None, tiling.threads))
        band, self.part = coordinate(Int32(cute.arch.block_idx()[0]), (None, parts))
        self.coord = coordinate(index(band) * tiling.lines + (line if tiling.lines > 1 else 0), shape_of(leader)[:-1])
        self.live = self.coord[0] < shape_of(leader)[0]
        self.columns, self.head = index(shape_of(leader)[-1]), index(0)
        if tiling.ragged:
            phase = Int32(row_address(leader, self.coord)) >> item_bytes(leader).bit_length() - 1
            self.head = index(-phase & tiling.vector - 1)
        self.margin = tiling.vector * spec.spares_a_chunk
        self.body = self.columns - self.head - self.margin & -tiling.vector  # elements in whole chunks

    def chunks(self, tile: Int32) -> list[Chunk]:
        vector, threads = self.tiling.vector, self.tiling.threads
        first = (self.index(tile) * self.tiling.span + self.thread) * vector
        left = pick(self.live, self.body - first, 0)
        offsets = range(0, self.tiling.span * vector, threads * vector)
        chunks = [Chunk(self.coord, self.live, self.head + first, offset, vector, offset < left) for offset in offsets]
        for start in range(0, 2 * (vector - 1) * self.tiling.ragged + self.margin, threads):
            end = self.index(self.thread + start)
            column = pick(end < self.head, end, end + self.body)
            chunks.append(Chunk(self.coord, self.live, column, 0, 1, self.live & (tile == 0) & (column < self.columns)))
        return chunks

    def prefetch(self, source: cute.Tensor) -> None:
        """This block's tile of a later row of a matrix, without its odd ends."""
        later, length = (self.coord[0] + self.tiling.ahead,), self.tiling.span * self.tiling.vector
        first = self.index(self.part) * length
        address = (row_address(source, later) + Int64(first) * item_bytes(source) + 15) & -16
        size = Int32(cutlass.min(self.columns - first - self.tiling.vector, length)) * item_bytes(source) & -16
        ptx.prefetch_to_l2(address, size, (self.thread == 0) & (later[0] < shape_of(source)[0]) & (size > 0))

    def team(self) -> Team:
        return Team(self.tiling.threads, self.tiling.block, self.tiling.cluster)


def _exchange(team: Team, kind: str, state: lockstep.State) -> lockstep.State:
    return team.reduce(state, functools.partial(lockstep.merge, kind))


@cute.kernel(preprocess=False)
def rows_kernel(spec: cutlass.Constexpr, parts: Int32, operands: Any) -> None:
    resident = spec.program.reductions and not spec.totals
    row = Row(spec, operands[spec.inputs], spec.tiling.cluster if resident else parts)
    chunks, team = row.chunks(row.part), row.team()
    follow_previous_kernel(spec.dependent_launch)
    for index in spec.prefetched:
        row.prefetch(operands[index])
    elements = lockstep.arguments(spec, operands, chunks, lockstep.fetch(spec, operands, chunks, bool(row.margin)))
    lockstep.run(spec, elements, chunks, operands, functools.partial(_exchange, team))
    team.finish()


class Totals(Handle):
    """The states of `count` reductions, in registers that a run-time loop can carry."""

    def __init__(self, spec: RowSpec, operands: Sequence[Any], count: int) -> None:
        self.spec, self.operands, self.kind = spec, operands, spec.program.next_reduction(spec.totals)
        self.registers = cute.make_rmem_tensor((spec.outputs, count), Float32)
        for which in range(count):
            self._set(which, lockstep.identity(self.kind))

    def _set(self, which: int, state: lockstep.State) -> None:
        for i, value in enumerate(state):
            self.registers[i, which] = value

    def state(self, which: int) -> lockstep.State:
        return tuple(self.registers[i, which] for i in range(self.spec.outputs))

    def merge(self, a: lockstep.State, b: lockstep.State) -> lockstep.State:
        return lockstep.merge(self.kind, a, b)

    def add(self, chunks: Sequence[Chunk], roomy: bool = False) -> None:
        """With several reductions, each takes one lane of every chunk."""
        found, count = lockstep.fetch(self.spec, self.operands, chunks, roomy), self.registers.shape[1]
        elements = lockstep.arguments(self.spec, self.operands, chunks, found)
        for which in range(count):
            state = lockstep.run(self.spec, [lanes[which::count] for lanes in elements], chunks)
            self._set(which, self.merge(self.state(which), state))

    def store(self, chunk: Chunk, states: Sequence[lockstep.State]) -> None:
        for i, values in enumerate(zip(*states, strict=True), self.spec.inputs):
            write_values(self.operands[i], self.spec.accesses[i], chunk, values, self.spec.sm)


def _store_row_total(row: Row, totals: Totals) -> None:
    team = row.team()
    total = team.reduce(totals.state(0), totals.merge)
    part, rank = coordinate(row.part, (None, row.tiling.cluster))
    totals.store(Chunk(row.coord, row.live, part, 0, 1, row.live & (row.thread == 0) & (rank == 0)), [total])
    team.finish()


@cute.kernel
def reduce_rows_kernel(spec: cutlass.Constexpr, parts: Int32, operands: Any) -> None:
    """The outputs have a column for each cluster of a row."""
    row, totals = Row(spec, operands[0], parts), Totals(spec, operands, 1)
    tiles = Int32(pieces(row.columns & -spec.tiling.vector, spec.tiling.span * spec.tiling.vector))
    follow_previous_kernel(spec.dependent_launch)
    for tile in cutlass.range(row.part, tiles, parts, unroll=1):
        totals.add(row.chunks(tile), bool(row.margin))
    _store_row_total(row, totals)
