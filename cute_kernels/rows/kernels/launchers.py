"""The host functions that the planner binds. Operands are a program's inputs and then its outputs."""

from typing import Any

import cuda.bindings.driver as cuda
import cutlass.cute as cute
from cutlass import Int32, Int64

from cute_kernels.rows.kernels.along_rows import reduce_rows_kernel, rows_kernel
from cute_kernels.rows.kernels.down_columns import reduce_columns_kernel, strip_grid
from cute_kernels.rows.kernels.operands import product, shape_of
from cute_kernels.rows.kernels.rope import rope_kernel, rope_threads
from cute_kernels.rows.kernels.stash import stash_bytes
from cute_kernels.rows.kernels.tiles import tile_grid, tiles_kernel
from cute_kernels.rows.spec import RopeSpec, RowSpec
from cute_kernels.runtime.hardware import SHARED_RESERVED
from cute_kernels.runtime.views import ceil_div


def _launch(kernel: Any, spec: RowSpec, blocks: Int64, stream: cuda.CUstream, shared_bytes: int = 0) -> None:
    needed = spec.tiling.blocks * (shared_bytes + 2 * SHARED_RESERVED)
    share = ceil_div(100 * needed, spec.shared_bytes)  # the rest is L1, which holds the loads in flight
    kernel.launch(
        grid=(Int32(blocks), 1, 1),
        block=(spec.tiling.block, 1, 1),
        cluster=(spec.tiling.cluster, 1, 1) if spec.tiling.cluster > 1 else None,
        smem=shared_bytes,
        min_blocks_per_mp=spec.tiling.blocks,
        preferred_smem_carveout=min(share, 100) if spec.tiling.blocks else None,
        use_pdl=spec.dependent_launch,
        stream=stream,
    )


def _bands(spec: RowSpec, leader: cute.Tensor) -> Int64:
    return (product(Int64, shape_of(leader)[:-1]) + (spec.tiling.lines - 1)) // spec.tiling.lines


def rows(spec: RowSpec, parts: Int32, *operands: Any, stream: cuda.CUstream) -> None:
    blocks = _bands(spec, operands[spec.inputs]) * parts
    _launch(rows_kernel(spec, parts, operands), spec, blocks, stream, stash_bytes(spec, operands))


def reduce_rows(spec: RowSpec, parts: Int32, *operands: Any, stream: cuda.CUstream) -> None:
    blocks = parts * spec.tiling.cluster
    _launch(reduce_rows_kernel(spec, blocks, operands), spec, _bands(spec, operands[0]) * blocks, stream)


def reduce_columns(spec: RowSpec, parts: Int32, *operands: Any, stream: cuda.CUstream) -> None:
    blocks = product(Int64, strip_grid(spec, operands[0], parts))
    if spec.tiling.lines == 1:
        blocks = (blocks + (spec.tiling.block - 1)) // spec.tiling.block
    _launch(reduce_columns_kernel(spec, parts, operands), spec, blocks, stream)


def tiles(spec: RowSpec, parts: Int32, *operands: Any, stream: cuda.CUstream) -> None:
    _launch(tiles_kernel(spec, operands), spec, product(Int64, tile_grid(spec, operands[spec.inputs])), stream)


def rope(spec: RopeSpec, ratio_bits: Int64, pairs: Int32, start: Int64, *tensors: Any, stream: cuda.CUstream) -> None:
    blocks = Int32((product(Int64, rope_threads(spec, tensors[0])) + (spec.block - 1)) // spec.block)
    kernel = rope_kernel(spec, *tensors, start, pairs, ratio_bits)
    kernel.launch(grid=(blocks, 1, 1), block=(spec.block, 1, 1), use_pdl=spec.sm >= 90, stream=stream)
