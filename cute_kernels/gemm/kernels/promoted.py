"""Main loops whose tensor cores sum only a short run of K at a time: e4m3, int8, and fp32 as bf16 limbs.

Tensor cores truncate as they accumulate, for e4m3 after about 14 bits. So each run starts from zero, and
ordinary fp32 arithmetic adds it to the accumulators, times its block scales if it has any. int8 sums are
exact, and stay in the tensor cores for all of K unless scales change along it.
"""

import functools
import itertools
from collections.abc import Iterable

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.cute.nvgpu import warpgroup

from cute_kernels.device import ptx
from cute_kernels.device.fragments import mma_depth, sum_type
from cute_kernels.device.handle import Handle
from cute_kernels.device.quantized import FragS
from cute_kernels.device.shared import SharedTile
from cute_kernels.gemm.kernels.feed import Feed
from cute_kernels.gemm.kernels.mainloop import Mainloop, Task
from cute_kernels.gemm.kernels.mma import DenseMma
from cute_kernels.gemm.kernels.wgmma import DenseWgmma
from cute_kernels.gemm.spec import LIMB_CHUNK, LIMBS, SCALE_BLOCK, KernelSpec

Factors = tuple[list[FragS], list[Float32]]  # for each row tile, and for each of a lane's columns


def _lane_columns(loop: Mainloop) -> tuple[Int32, list[int]]:
    """This lane's first column in its warp's tile, and all of them from there."""
    first = loop.fragment(0, 0).coord(cute.arch.lane_idx(), 0)[1]
    return first, [8 * j + value for j in range(loop.column_tiles) for value in (0, 1)]


class LineScales(Handle):
    """Scales for all of K, fetched as a tile starts. A lane holds its own rows', and every 32nd column's."""

    def __init__(self, loop: Mainloop, task: Task) -> None:
        def fetch(side: int, offset: Int32) -> Float32:
            line = task.work.first(side, task.spec.tile[side]) + loop.origin[side] + offset
            return task.scales[side][cutlass.min(line, task.scales[side].shape[0] - 1), 0]

        self.rows = [FragS([fetch(0, i * loop.row_step + FragS.row(v)) for v in (0, 1)]) for i in range(loop.row_tiles)]
        self.columns = [fetch(1, j + cute.arch.lane_idx()) for j in range(0, loop.warp_tile[1], 32)]

    def factors(self, loop: Mainloop) -> Factors:
        first, places = _lane_columns(loop)
        return self.rows, [cute.arch.shuffle_sync(self.columns[place // 32], first + place % 32) for place in places]


class Promoting(Mainloop):
    """Comes before a dense main loop among a class's bases, and takes its sums over."""

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        spec = self.spec
        one_row_tile = spec.promotes and spec.kernel == "wgmma"
        self.sums = cute.make_rmem_tensor(
            spec.accumulators // (self.row_tiles if one_row_tile else 1), sum_type(self.dtype)
        )
        self.sums.fill(0)
        self.line_scales = LineScales(self, task) if spec.scaling and not spec.scaling.blocks else None
        self.scale_tiles = task.tiles[2:]
        self.runs = 1 if spec.limbs else self.warp_tile[2] // SCALE_BLOCK

    @staticmethod
    def feeds(spec: KernelSpec, b: cute.Tensor, a: cute.Tensor, groups: cute.Tensor | None) -> list[Feed]:
        """Block scales, the rows' and then the columns', travel with the operands."""
        feeds = Mainloop.feeds(spec, b, a, groups)
        for side in (0, 1) if spec.scaling and spec.scaling.blocks else ():
            granule, block = spec.scale_granule(side), SCALE_BLOCK if side == spec.weight_side else 1
            shape = spec.tile[side] // granule, spec.tile[2] // SCALE_BLOCK
            feeds.append(
                Feed(SharedTile(Float32, shape, 0, shape[0], False, spec.stages), side, granule=granule, block=block)
            )
        return feeds

    def block_scales(self, side: int, stage: Int32, run: int, first: Int32, places: Iterable[int]) -> list[Float32]:
        """For the lines `first + place` of this warp's tile."""
        granule = self.spec.scale_granule(side)
        origin = (self.origin[side] + first) // granule, self.origin[2] // SCALE_BLOCK

        @functools.cache
        def entry(index: int) -> Float32:
            return ptx.load_shared(self.scale_tiles[side].address(stage, origin, (index, run)), 1)[0].bitcast(Float32)

        return [entry(place // granule) for place in places]

    def run_factors(self, stage: Int32, run: int) -> Factors | None:
        if not self.scale_tiles:
            return None
        places = [i * self.row_step + half for i in range(self.row_tiles) for half in (0, 8)]
        rows = self.block_scales(0, stage, run, FragS.row(0), places)
        columns = self.block_scales(1, stage, run, *_lane_columns(self))
        return [FragS(rows[i : i + 2]) for i in range(0, len(rows), 2)], columns

    def add(self, row_tiles: Iterable[int], sums: cute.Tensor, factors: Factors | None, fresh: bool = False) -> None:
        """Adds `sums`, which holds these row tiles, to the accumulators, or with `fresh`, puts them there."""
        column_tiles = min(self.column_tiles, self.widths[0] // 8)
        for (slot, i), j in itertools.product(enumerate(row_tiles), range(column_tiles)):
            total, part = self.fragment(i, j), self.fragment(slot, j, sums)
            for value in range(4):
                term, before = Float32(part.values[value]), total.values[value]
                if factors is None:
                    total.values[value] = before + term
                    continue
                scale = factors[0][i].of(total, value) * factors[1][2 * j + value % 2]
                total.values[value] = term * scale if fresh else cute.math.fma(term, scale, before)

    def finish(self) -> None:
        if self.line_scales is not None:
            sums = self.accumulators if self.spec.promotes else self.sums
            self.add(range(self.row_tiles), sums, self.line_scales.factors(self), fresh=True)


class Int8Wgmma(Promoting, DenseWgmma):
    pass


class PromotingWgmma(Promoting, DenseWgmma):
    """A warpgroup waits for each run, and the tensor cores serve another warpgroup meanwhile."""

    walk = Mainloop.walk

    def terms(self, run: int) -> list[tuple[int, int]]:
        """The steps of a and of b that a run multiplies."""
        steps = (LIMB_CHUNK if self.spec.limbs else SCALE_BLOCK) // mma_depth(self.dtype)
        if not self.spec.limbs:
            return [(step, step) for step in range(run * steps, (run + 1) * steps)]
        # The smallest products first, so that truncation costs them little. Those below 2**-24 are left out.
        pairs = [(i, order - i) for order in reversed(range(LIMBS)) for i in range(order + 1)]
        return [(i * steps + step, j * steps + step) for i, j in pairs for step in range(steps)]

    def multiply(self, stage: Int32) -> None:
        mma = self.tiled_mma(warpgroup.OperandSource.SMEM)
        tCrA, tCrB = self.descriptors(mma, "A", stage), self.descriptors(mma, "B", stage)
        factors = None
        for run, row_tile in itertools.product(range(self.runs), range(self.row_tiles)):
            warpgroup.fence()
            for index, (a_step, b_step) in enumerate(self.terms(run)):
                mma.set(warpgroup.Field.ACCUMULATE, index > 0)
                self.wgmma(mma, 0, tCrA[None, row_tile, a_step], tCrB[None, 0, b_step])
            warpgroup.commit_group()
            factors = factors if row_tile else self.run_factors(stage, run)
            warpgroup.wait_group(0)
            self.add([row_tile], self.sums, factors)


class PromotingMma(Promoting, DenseMma):
    def multiply(self, stage: Int32) -> None:
        for run in range(self.runs):
            self.multiply_run(stage, run * SCALE_BLOCK, SCALE_BLOCK)
            if self.spec.promotes:
                self.add(range(self.row_tiles), self.sums, self.run_factors(stage, run))
                self.sums.fill(0)
