"""Puts the activations' columns in the order that an act-order weight keeps its own in.

The order is sealed as the weight is, so it is read early. The product may start at once too, since it waits for
this kernel before it reads anything but its weight.
"""

from typing import Any

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64, Uint8

from cute_kernels.device import ptx, words

_THREADS, _VECTOR, _ITEM_BYTES = 512, 8, 2


def _origins(mOrder: cute.Tensor, column: Int32) -> list[Int32]:
    return words.load(mOrder.iterator.toint() + 4 * Int64(column), 4 * _VECTOR, column < mOrder.shape[0])


def _move(row: Any, origins: list[Int32], target: Int64, wanted: Any) -> None:
    """From a `row` in global or in shared memory."""
    found = [words.load(row + origin * _ITEM_BYTES, _ITEM_BYTES, wanted & (origin >= 0))[0] for origin in origins]
    words.store(target, _VECTOR * _ITEM_BYTES, words.join(found, 8 * _ITEM_BYTES), wanted)


def _keep(registers: cute.Tensor, values: list[Int32]) -> None:
    for i, value in enumerate(values):
        registers[i] = value


@cute.kernel
def _kernel(
    dependent_launch: cutlass.Constexpr,
    lines: cutlass.Constexpr,
    mSource: cute.Tensor,
    mTarget: cute.Tensor,
    mOrder: cute.Tensor,
    pieces: Int32,
) -> None:
    """`pieces` blocks share each band of rows, and their warps take turns along it."""
    block, rows, columns = cute.arch.block_idx()[0], mSource.shape[0], mOrder.shape[0]
    top, thread, threads = block // pieces * max(lines, 1), cute.arch.thread_idx()[0], cute.arch.block_dim()[0]
    first, step = ((thread >> 5) * pieces + block % pieces) * 32 + (thread & 31), pieces * threads * _VECTOR
    if cutlass.const_expr(dependent_launch):
        cute.arch.griddepcontrol_launch_dependents()
    upcoming = cute.make_rmem_tensor(_VECTOR, Int32)
    _keep(upcoming, _origins(mOrder, first * _VECTOR))
    for column in cutlass.range(first * _VECTOR + step, columns, step, unroll=1):
        ptx.prefetch((mOrder.iterator + column).toint())
    if cutlass.const_expr(dependent_launch):
        cute.arch.griddepcontrol_wait()
    sources = [mSource[cutlass.min(top + i, rows - 1), None].iterator.toint() for i in range(max(lines, 1))]
    if cutlass.const_expr(lines):  # whole rows wait in shared memory, where scattered reads are cheap
        base, length = Int32(cute.arch.get_dyn_smem(Uint8, 16).toint()), mSource.shape[1] * _ITEM_BYTES
        for i in cutlass.range_constexpr(lines):
            staged = base + i * ((length + 15) & -16)
            for at in cutlass.range(16 * thread, length, 16 * threads, unroll=1):
                ptx.copy_async(staged + at, sources[i] + at, cutlass.min(length - at, 16))
            sources[i] = staged
        cute.arch.cp_async_commit_group()
        cute.arch.cp_async_wait_group(0)
        cute.arch.sync_threads()
    for column in cutlass.range(first * _VECTOR, columns, step, unroll=1):
        origins = [upcoming[i] for i in range(_VECTOR)]
        _keep(upcoming, _origins(mOrder, column + step))
        for i in cutlass.range_constexpr(len(sources)):
            _move(sources[i], origins, mTarget[top + i, None].iterator.toint() + column * _ITEM_BYTES, top + i < rows)


@cute.jit
def reorder(
    dependent_launch: cutlass.Constexpr,
    lines: cutlass.Constexpr,  # that a block stages, in `shared_bytes`; 0: it reads one row where it lies
    shared_bytes: cutlass.Constexpr,
    mSource: cute.Tensor,  # (rows, K), with aligned and contiguous rows
    mTarget: cute.Tensor,
    mOrder: cute.Tensor,  # a multiple of 8 long
    processors: Int32,
    stream: cuda.CUstream,
) -> None:
    """target[:, i] = source[:, order[i]], which is zero where order[i] < 0.

    It weighs alike on every multiprocessor, or the product's blocks would crowd on those that it left free.
    And it keeps the product's share of shared memory, which a multiprocessor must drain to change.
    """
    bands = cute.ceil_div(mSource.shape[0], max(lines, 1))
    pieces = cutlass.max(processors // bands, 1)
    _kernel(dependent_launch, lines, mSource, mTarget, mOrder, pieces).launch(
        grid=(cutlass.max(bands * pieces, processors), 1, 1),
        block=(_THREADS if lines else _THREADS // 4, 1, 1),
        smem=shared_bytes,
        preferred_smem_carveout=100,
        use_pdl=dependent_launch,
        stream=stream,
    )
