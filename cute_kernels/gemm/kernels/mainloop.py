"""What every main loop has in common: accumulators, their place in the tile, and the walk along K."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int8, Int32
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from cute_kernels.device.fragments import FragC, mma_depth, one_instruction, sum_type
from cute_kernels.device.handle import Handle
from cute_kernels.device.ring import Cursor, Ring
from cute_kernels.device.shared import Coord, SharedTile
from cute_kernels.gemm.kernels.feed import Feed, contiguous_mode
from cute_kernels.gemm.kernels.scheduler import Turns, Work
from cute_kernels.gemm.spec import KernelSpec


@dataclass(frozen=True)
class Task:
    """What a main loop is given for one tile."""

    spec: KernelSpec
    tiles: Sequence[SharedTile]  # of `feeds`
    work: Work
    scales: tuple  # in global memory, for the rows and for the columns


class Mainloop(Handle):
    """Built by each math warp for each tile. A warp's accumulators are a grid of FragCs."""

    row_step = 16  # from one of a warp's FragCs to the next

    def __init__(self, task: Task) -> None:
        self.spec = spec = task.spec
        self.b, self.a = task.tiles[:2]
        self.dtype = self.b.dtype
        warp = cute.arch.warp_idx() % spec.team_warps if spec.teams > 1 else cute.arch.warp_idx()
        self.warp = tuple(cute.idx2crd(warp, spec.warps))
        self.warp_tile = (
            spec.tile[0] // spec.warps[0],
            spec.padded_columns // spec.warps[1],
            spec.tile[2] // spec.warps[2],
        )
        self.origin = tuple(index * size for index, size in zip(self.warp, self.warp_tile, strict=True))
        self.row_tiles, self.column_tiles = self.warp_tile[0] // 16, self.warp_tile[1] // 8
        self.widths = spec.widths  # that the tile may have
        self.accumulators = cute.make_rmem_tensor(spec.accumulators, Float32)
        self.accumulators.fill(0.0)
        self.sums = self.accumulators  # what the tensor cores add to

    @staticmethod
    def feeds(spec: KernelSpec, b: cute.Tensor, a: cute.Tensor, groups: cute.Tensor | None) -> list[Feed]:
        """One for each of the tensors, in their order."""
        rows, columns, k = spec.tile
        feeds = []
        for tensor, size, side in ((b, columns, 1), (a, rows, 0)):
            major = contiguous_mode(tensor) or 0
            tile = SharedTile.for_mma(tensor.element_type, (size, k), major, spec.stages, spec.swizzle_bits)
            whole_runs = spec.whole_runs and major == 1 and spec.multicast[1 - side] == 1  # three runs do not halve
            gate_run = spec.gate_run if spec.gated and side == spec.weight_side else 0
            feeds.append(
                Feed(
                    tile,
                    side,
                    whole_runs=whole_runs,
                    read_once=spec.read_once and side == spec.weight_side,
                    gate_run=gate_run,
                    trims=spec.trims and major == 1 and size > 8 and not gate_run,
                )
            )
        return feeds

    def fragment(self, row_tile: int, column_tile: int, registers: cute.Tensor | None = None) -> FragC:
        registers = self.accumulators if registers is None else registers
        return FragC(cute.local_tile(registers, (4,), (column_tile + self.column_tiles * row_tile,)))

    def thread_layout(self) -> tuple[Coord, list[tuple[int, Coord]]]:
        """The tile coordinate of this thread's first accumulator, and each mode's extent and step from there."""
        fragment = self.fragment(0, 0)
        row, column = fragment.coord(cute.arch.lane_idx(), 0)
        modes = [(2, fragment.coord(0, 1)), (2, fragment.coord(0, 2))]
        modes += [(self.column_tiles, (0, 8)), (self.row_tiles, (self.row_step, 0))]
        return (self.origin[0] + row, self.origin[1] + column), modes

    def multiply(self, stage: Int32) -> None:
        """Adds one stage's product to the accumulators."""
        raise NotImplementedError

    def finish(self) -> None:
        """After the last stage."""

    @cute.jit
    def walk(self, ring: Ring, cursor: Cursor, k_tiles: Int32, turns: Turns | None) -> None:
        for _ in cutlass.range(k_tiles, unroll=1):
            ring.wait_full(cursor)
            self.multiply(cursor.stage)
            cute.arch.sync_warp()
            ring.release(cursor.stage)
            cursor.advance()

    def run(self, ring: Ring, cursor: Cursor, k_tiles: Int32, turns: Turns | None) -> None:
        self.walk(ring, cursor, k_tiles, turns)
        self.finish()


class WarpgroupMainloop(Mainloop):
    """A stage is one or more batches of wgmmas, and one batch runs while the next is prepared."""

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self.warpgroup = self.warp[0] // 4
        self.width = task.work.width
        if self.spec.weights is None:  # in shared memory, a wgmma's 64 rows are neighbours
            self.origin = (self.warpgroup * 4 * self.warp_tile[0] + self.warp[0] % 4 * 16, 0, self.origin[2])
            self.row_step = 64
        self.steps = self.warp_tile[2] // mma_depth(self.dtype)

    def tiled_mma(self, source: warpgroup.OperandSource) -> cute.TiledMma:
        majors = [OperandMajorMode.K if tile.contiguous else OperandMajorMode.MN for tile in (self.a, self.b)]
        if source is warpgroup.OperandSource.RMEM:
            majors[0] = OperandMajorMode.K
        shape = (64, self.widths[0], mma_depth(self.dtype))
        types: tuple[Any, ...]
        if self.dtype.width == 8:
            op, types = warpgroup.MmaI8Op if self.dtype is Int8 else warpgroup.MmaF8Op, (self.dtype, self.dtype)
        else:
            op, types = warpgroup.MmaF16BF16Op if self.dtype.width == 16 else _WarpgroupTF32Op, (self.dtype,)
        mma = cute.make_tiled_mma(op(*types, sum_type(self.dtype), shape, source, *majors))
        mma.set(warpgroup.Field.ACCUMULATE, True)
        return mma

    def descriptors(self, mma: cute.TiledMma, operand: str, stage: Int32) -> cute.Tensor:
        """(descriptor, instructions along rows or columns, steps) of this warpgroup's part of a stage."""
        tile, size, index = (
            (self.a, 4 * self.warp_tile[0], self.warpgroup) if operand == "A" else (self.b, self.widths[0], 0)
        )
        sPart = cute.local_tile(tile.tensor(), (size, self.warp_tile[2]), (None, None, None))
        tCs = getattr(mma.get_slice(0), f"partition_{operand}")(sPart)
        return getattr(mma, f"make_fragment_{operand}")(tCs)[None, None, None, index, self.warp[2], stage]

    def wgmma(self, mma: cute.TiledMma, row_tile: int, a: cute.Tensor, b: cute.Tensor) -> None:
        total = one_instruction(self.sums.iterator + row_tile * 4 * self.column_tiles, mma.tv_layout_C.shape[1])
        a = one_instruction(a.iterator, 1 if cute.size(a) == 1 else mma.tv_layout_A.shape[1])  # a descriptor or a FragA
        b = one_instruction(b.iterator, 1)
        cute.gemm(mma, total, a, b, total)

    def issue(self, stage: Int32) -> Iterator[None]:
        """Issues a stage's wgmmas, and yields after it commits each batch."""
        raise NotImplementedError

    def multiply_overlapped(self, ring: Ring, stage: Int32, previous: Int32) -> None:
        for batch, _ in enumerate(self.issue(stage)):
            warpgroup.wait_group(1)
            if batch == 0:
                ring.release(previous, previous >= 0)

    def narrowed(self, widths: range) -> Self:
        """On the same accumulators."""
        loop = copy.copy(self)
        loop.widths = widths
        return loop

    @cute.jit
    def at_width(self, function: cutlass.Constexpr) -> None:
        """Calls it with a loop that has only the tile's width."""
        if cutlass.const_expr(len(self.widths) == 1):
            function(self)
        elif self.width == self.widths[0]:
            function(self.narrowed(self.widths[:1]))
        else:
            self.narrowed(self.widths[1:]).at_width(function)

    @cute.jit
    def walk(self, ring: Ring, cursor: Cursor, k_tiles: Int32, turns: Turns | None) -> None:
        previous = Int32(-1)
        for _ in cutlass.range(k_tiles, unroll=1):
            ring.wait_full(cursor)
            self.multiply_overlapped(ring, cursor.stage, previous)
            previous = cursor.stage
            cursor.advance()
        if cutlass.const_expr(turns is not None):
            turns.pass_on()  # type: ignore[union-attr]
        warpgroup.wait_group(0)
        ring.release(previous)

    def run(self, ring: Ring, cursor: Cursor, k_tiles: Int32, turns: Turns | None) -> None:
        if self.spec.loop_for_each_width:
            self.at_width(lambda loop: loop.walk(ring, cursor, k_tiles, turns))
        else:
            self.walk(ring, cursor, k_tiles, turns)
        self.finish()


class _WarpgroupTF32Op(warpgroup.MmaF16BF16Op):
    """The compiler has Hopper's tf32 atom; only its Python front end lacks a name for it."""

    def _verify(self) -> Any:
        pass
