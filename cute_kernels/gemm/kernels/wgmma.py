"""The dense main loop for Hopper: wgmma reads both operands from shared memory."""

from collections.abc import Iterator

from cutlass import Int32
from cutlass.cute.nvgpu import warpgroup

from cute_kernels.gemm.kernels.mainloop import WarpgroupMainloop


class DenseWgmma(WarpgroupMainloop):
    def issue(self, stage: Int32) -> Iterator[None]:
        mma = self.tiled_mma(warpgroup.OperandSource.SMEM)
        tCrA, tCrB = self.descriptors(mma, "A", stage), self.descriptors(mma, "B", stage)
        warpgroup.fence()
        for step in range(self.steps):
            for row_tile in range(self.row_tiles):
                self.wgmma(mma, row_tile, tCrA[None, row_tile, step], tCrB[None, 0, step])
        warpgroup.commit_group()
        yield
