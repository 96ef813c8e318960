"""The host functions that the planner binds: the product itself, and the small kernels before and after it."""

from typing import Any

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute
from cutlass import Float8E4M3FN, Float32, Int8, Int32, TFloat32

from cute_kernels.device.dependent import follow_previous_kernel
from cute_kernels.gemm.kernels.async_kernel import async_kernel
from cute_kernels.gemm.kernels.epilogue import Epilogue
from cute_kernels.gemm.kernels.feed import make_tma_load
from cute_kernels.gemm.kernels.flat import blocks_over, launch_blocks, run_at, thread_coord
from cute_kernels.gemm.kernels.limbs import split_limbs as split_limbs
from cute_kernels.gemm.kernels.mainloop import Mainloop
from cute_kernels.gemm.kernels.mma import DenseMma
from cute_kernels.gemm.kernels.promoted import Int8Wgmma, PromotingMma, PromotingWgmma
from cute_kernels.gemm.kernels.reorder import reorder as reorder
from cute_kernels.gemm.kernels.scheduler import Extent
from cute_kernels.gemm.kernels.simt import DenseSimt
from cute_kernels.gemm.kernels.tma_kernel import tma_kernel
from cute_kernels.gemm.kernels.tma_store import make_store_tmas
from cute_kernels.gemm.kernels.wgmma import DenseWgmma
from cute_kernels.gemm.spec import KernelSpec
from cute_kernels.quant.kernels.mma import QuantMma
from cute_kernels.quant.kernels.wgmma import QuantWgmma

_COPY_LINES = 8  # that one thread copies an element of
_PARTS_AT_ONCE = 16  # that a thread of `sum_parts` loads before it adds any


def mainloop_of(spec: KernelSpec) -> type[Mainloop]:
    if spec.weights is not None:
        return QuantWgmma if spec.kernel == "wgmma" else QuantMma
    if spec.scaling is not None or spec.limbs:
        return PromotingMma if spec.kernel == "mma" else PromotingWgmma if spec.promotes else Int8Wgmma
    return {"wgmma": DenseWgmma, "mma": DenseMma, "simt": DenseSimt}[spec.kernel]


def operand_type(spec: KernelSpec, stored: Any) -> Any:
    """What the arithmetic takes an operand's bits for."""
    if spec.scaling is not None:
        return Int8 if spec.scaling.integer else Float8E4M3FN
    return TFloat32 if stored is Float32 and spec.kernel != "simt" else stored


def _as_operand(spec: KernelSpec, tensor: cute.Tensor) -> cute.Tensor:
    dtype = operand_type(spec, tensor.element_type)
    return cute.make_tensor(cute.recast_ptr(tensor.iterator, dtype=dtype), tensor.layout)


@cute.jit
def gemm(
    spec: cutlass.Constexpr,
    functor: cutlass.Constexpr,
    mA: cute.Tensor,  # (rows, k, batch), or packed codes
    mB: cute.Tensor,  # (columns, k, batch)
    mOut: cute.Tensor,  # (rows, columns, batch), like the next two
    mBias: Any,
    mResidual: Any,
    mGroups: Any,  # packed scales and zero points
    mRowScales: Any,  # or a packed weight's gains
    mColumnScales: Any,
    mRange: Any,  # see `limbs.py`
    mTails: Any,  # see `tails.py`
    clusters: Int32,
    parts: Int32,
    band: Int32,
    tail: Int32,
    patience: Int32,
    stream: cuda.CUstream,
) -> None:
    mainloop = mainloop_of(spec)
    operands = _as_operand(spec, mB), _as_operand(spec, mA), mGroups
    feeds = tuple(mainloop.feeds(spec, *operands))
    sources = operands[: 2 if spec.weights is None else 3]
    extent = Extent.of(spec, mB, mOut.shape[:2], band, tail)
    outputs = extent, mOut, mBias, mResidual, (mRowScales, mColumnScales), mRange
    if cutlass.const_expr(spec.tma):
        tmas = [
            make_tma_load(feed, source, spec.multicast[1 - feed.side], extent.width)
            for feed, source in zip(feeds, sources, strict=False)
        ]
        store_tmas = (
            make_store_tmas(spec, mOut, mResidual, extent.width) if cutlass.const_expr(spec.store_rounds) else None
        )
        kernel = tma_kernel(spec, functor, mainloop, feeds, tmas, store_tmas, *outputs, mTails, patience)
    else:
        kernel = async_kernel(spec, functor, mainloop, feeds, (*sources, mRowScales, mColumnScales), *outputs)
    peers = spec.multicast[0] * spec.multicast[1]
    kernel.launch(
        grid=(clusters * peers, parts, 1),
        block=(32 * spec.total_warps, 1, 1),
        cluster=(peers, spec.cluster_parts, 1) if cutlass.const_expr(peers * spec.cluster_parts > 1) else None,
        smem=spec.shared_bytes,
        min_blocks_per_mp=spec.blocks,
        preferred_smem_carveout=100,
        use_pdl=spec.dependent_launch,
        stream=stream,
    )


@cute.kernel
def _naive_kernel(
    functor: cutlass.Constexpr, mA: cute.Tensor, mB: cute.Tensor, mOut: cute.Tensor, mBias: Any, mResidual: Any
) -> None:
    rows, columns, batches = mOut.shape
    column, row, batch = thread_coord(columns, rows, batches)
    epilogue = Epilogue(functor, mOut, mBias, mResidual)
    if batch < batches:
        total = Float32(0.0)
        for k in range(mA.shape[1]):
            total = cute.math.fma(Float32(mA[row, k, batch]), Float32(mB[column, k, batch]), total)
        epilogue.store((row, column, batch), [total], epilogue.fetch((row, column, batch)))


@cute.jit
def naive_gemm(
    functor: cutlass.Constexpr,
    mA: cute.Tensor,
    mB: cute.Tensor,
    mOut: cute.Tensor,
    mBias: Any,
    mResidual: Any,
    stream: cuda.CUstream,
) -> None:
    """One thread for each element, straight from global memory."""
    launch_blocks(_naive_kernel(functor, mA, mB, mOut, mBias, mResidual), blocks_over(mOut.shape), False, stream)


@cute.kernel
def _sum_parts_kernel(
    functor: cutlass.Constexpr,
    dependent_launch: cutlass.Constexpr,
    vector: cutlass.Constexpr,
    mParts: cute.Tensor,
    mOut: cute.Tensor,
    mBias: Any,
    mResidual: Any,
) -> None:
    rows, columns, batches = mOut.shape
    run, row, batch = thread_coord(columns // vector, rows, batches)
    column, parts, halves = run * vector, mParts.shape[1], 2 if functor.mode == "gated" else 1
    epilogue = Epilogue(functor, mOut, mBias, mResidual, vector)
    follow_previous_kernel(dependent_launch)
    if batch < batches:
        bias, residual = epilogue.fetch((row, column, batch))
        totals = cute.make_rmem_tensor((vector, halves), Float32)
        values = cute.make_rmem_tensor((vector, halves, _PARTS_AT_ONCE), Float32)
        totals.fill(0.0)
        for first in cutlass.range(0, parts, _PARTS_AT_ONCE, unroll=1):
            values.fill(0.0)
            for half in cutlass.range_constexpr(halves):
                mRest = cute.domain_offset((batch, first, row, half * columns + column), mParts)
                for i in cutlass.range_constexpr(_PARTS_AT_ONCE):
                    if i < parts - first:
                        values[None, half, i].store(run_at(mRest, (0, i, 0, 0), vector).load())
            for i in cutlass.range_constexpr(_PARTS_AT_ONCE):
                totals.store(totals.load() + values[None, None, i].load())
        sums = [[totals[i, half] for i in range(vector)] for half in range(halves)]
        epilogue.store((row, column, batch), sums[0], (bias, sums[-1] if halves == 2 else residual))


@cute.jit
def sum_parts(
    functor: cutlass.Constexpr,
    dependent_launch: cutlass.Constexpr,
    vector: cutlass.Constexpr,  # neighbouring outputs that one thread takes
    mParts: cute.Tensor,  # (batch, parts, rows, columns)
    mOut: cute.Tensor,
    mBias: Any,
    mResidual: Any,
    stream: cuda.CUstream,
) -> None:
    """Adds the parts of K in order, and finishes the sum."""
    rows, columns, batches = mOut.shape
    kernel = _sum_parts_kernel(functor, dependent_launch, vector, mParts, mOut, mBias, mResidual)
    blocks = blocks_over((rows, columns // vector, batches))
    # Without a number of blocks to aim for, the compiler saves registers by keeping few loads in flight.
    launch_blocks(kernel, blocks, dependent_launch, stream, min_blocks_per_mp=1)


def _copy_threads(mTarget: cute.Tensor) -> tuple[Any, ...]:
    *batch, lines, length = mTarget.shape
    return length, cute.ceil_div(lines, _COPY_LINES), *batch, 1


@cute.kernel
def _copy_kernel(dependent_launch: cutlass.Constexpr, mSource: cute.Tensor, mTarget: cute.Tensor) -> None:
    position, band, *batch, beyond = thread_coord(*_copy_threads(mTarget))
    lines = mTarget.shape[-2]
    follow_previous_kernel(dependent_launch)
    if beyond == 0:
        values = cute.make_rmem_tensor(_COPY_LINES, mTarget.element_type)
        for i in cutlass.range_constexpr(_COPY_LINES):
            values[i] = mSource[(*batch, cutlass.min(band * _COPY_LINES + i, lines - 1), position)]
        for i in cutlass.range_constexpr(_COPY_LINES):
            if band * _COPY_LINES + i < lines:
                mTarget[(*batch, band * _COPY_LINES + i, position)] = values[i]


@cute.jit
def copy(
    dependent_launch: cutlass.Constexpr, mSource: cute.Tensor, mTarget: cute.Tensor, stream: cuda.CUstream
) -> None:
    """Takes any strides."""
    kernel = _copy_kernel(dependent_launch, mSource, mTarget)
    launch_blocks(kernel, blocks_over(_copy_threads(mTarget)), dependent_launch, stream)
