"""Packed weights on wgmma: decoded and scaled into FragA registers, with the tokens read from shared memory.

In fp16, and in bf16 with no zero points, a row's scales are first divided by its gain, a power of two that brings
its largest weight just under fp16's limit, and the fp32 sums are multiplied by it at the end. So scales of any
dtype and size work.

Only symmetric bf16 weights are scaled by the instruction that decodes them. For the others, few tokens make it cheaper
to scale late: the tensor cores sum one group of bare codes, and its scale multiplies that sum.
"""

import operator
from collections.abc import Iterator
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Float16, Float32, Int32
from cutlass.cute.nvgpu import warpgroup

from cute_kernels.device import ptx
from cute_kernels.device.convert import multiply_pair, to_pair
from cute_kernels.device.fragments import FragA
from cute_kernels.device.quantized import SCALED_UNIT, FragS, FragZP, decode_scaled, decoded_unit
from cute_kernels.gemm.kernels.feed import Feed, source_index
from cute_kernels.gemm.kernels.mainloop import Task, WarpgroupMainloop
from cute_kernels.gemm.spec import KernelSpec
from cute_kernels.quant.format import PACKING, TILE_COLUMNS
from cute_kernels.quant.kernels.stage import PackedStage, packed_feeds

_MOST_LATE_TOKENS = 32


class QuantWgmma(WarpgroupMainloop):
    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self.packed = PackedStage(self.spec, task.tiles[1], task.tiles[2], (self.origin[0], self.origin[2]), self.dtype)
        spec, gains = self.spec, task.scales[0]
        self.batch_steps = spec.decode_steps
        self.fused = self.dtype is BFloat16 and not self.packed.weights.zero_points
        self.late = (
            not self.fused and spec.tile[1] <= _MOST_LATE_TOKENS and self.packed.span >= 128 and self.row_tiles == 1
        )
        if self.late:
            self.sums = cute.make_rmem_tensor(spec.accumulators, Float32)  # of one group
            self.pending = cute.make_rmem_tensor(2, Float32)  # that group's scales
            self.sums.fill(0.0)
            self.pending.fill(0.0)
        self.gains: list[FragS] = []
        self.factors = [FragS([1 / decoded_unit(self.dtype)] * 2)] * self.row_tiles
        if self.fused or (self.dtype is Float16 and not self.late):
            first, outputs = task.work.row * spec.tile[0] + self.origin[0], gains.shape[0]
            for i in range(self.row_tiles):
                rows = [cutlass.min(first + i * self.row_step + FragS.row(value), outputs - 1) for value in (0, 1)]
                self.gains.append(FragS([gains[source_index(spec.gate_run * spec.gated, r, outputs)] for r in rows]))
            self.factors = [FragS([ptx.reciprocal(gain) for gain in pair.values]) for pair in self.gains]

    @staticmethod
    def feeds(spec: KernelSpec, b: cute.Tensor, a: cute.Tensor, groups: cute.Tensor | None) -> list[Feed]:
        return packed_feeds(spec, b)

    def group(self, stage: Int32, row_tile: int, k: int) -> tuple[FragS, FragZP]:
        """With the scales as pairs in the activations' dtype, unless they are applied late."""
        scales, zeros = self.packed.group(stage, row_tile * self.row_step, k)
        if self.late:
            return scales, zeros
        products = zip(scales.values, self.factors[row_tile].values, strict=True)
        return FragS([to_pair(scale * factor, self.dtype) for scale, factor in products]), zeros

    def dequantise(self, words: list[Int32], k: int, scales: FragS, zeros: FragZP) -> FragA:
        if self.fused:
            bits = self.packed.weights.bits
            return decode_scaled(words, PACKING[bits], bits, k % TILE_COLUMNS // 16, scales)
        weights = self.packed.decode(words, k, zeros)
        if self.late:
            return weights.set_words([ptx.pinned(weights.words[i]) for i in range(4)])
        pairs = [multiply_pair(weights.words[i], scales.of(weights, 2 * i), self.dtype) for i in range(4)]
        return weights.set_words(pairs)

    def issue(self, stage: Int32) -> Iterator[None]:
        mma, rows = self.tiled_mma(warpgroup.OperandSource.RMEM), range(self.row_tiles)
        tCrB = self.descriptors(mma, "B", stage)
        words: list[Any] = []
        groups: list[Any] = []
        for first in range(0, self.steps, self.batch_steps):
            batch = []
            for step in range(first, first + self.batch_steps):
                k = 16 * step
                if k % TILE_COLUMNS == 0:
                    words = [self.packed.words(stage, i * self.row_step, k) for i in rows]
                if k % self.packed.span == 0:
                    groups = [self.group(stage, i, k) for i in rows]
                batch += [(i, step, self.dequantise(words[i], k, *groups[i])) for i in rows]
            if self.late and 16 * first % self.packed.span == 0:
                warpgroup.wait_group(0)
                self.add_group()
                self.pending[0], self.pending[1] = groups[0][0].values
            self.at_width(operator.methodcaller("submit", batch, tCrB))
            yield

    def submit(self, batch: list[tuple[int, int, FragA]], tCrB: cute.Tensor) -> None:
        mma = self.tiled_mma(warpgroup.OperandSource.RMEM)
        warpgroup.fence()
        for i, step, weights in batch:
            if self.late:
                mma.set(warpgroup.Field.ACCUMULATE, 16 * step % self.packed.span > 0)
            self.wgmma(mma, i, weights.values, tCrB[None, 0, step])
        warpgroup.commit_group()

    def add_group(self) -> None:
        for j in range(self.column_tiles):
            FragS([self.pending[0], self.pending[1]]).accumulate(self.fragment(0, j), self.fragment(0, j, self.sums))

    def finish(self) -> None:
        if self.late:
            self.add_group()
            self.accumulators.store(self.accumulators.load() * (1 / decoded_unit(self.dtype)))
        for i, gain in enumerate(self.gains):
            for j in range(self.column_tiles):
                total = self.fragment(i, j)
                for value in range(4):
                    total.values[value] *= gain.of(total, value) * (1 / SCALED_UNIT if self.fused else 1.0)
