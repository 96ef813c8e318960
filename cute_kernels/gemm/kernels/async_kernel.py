"""The kernel for any GPU from sm_80 on: all warps copy with cp.async, a few stages ahead of their arithmetic."""

from collections.abc import Sequence
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from cute_kernels.device.dependent import follow_previous_kernel
from cute_kernels.device.ring import Cursor
from cute_kernels.device.shared import SharedMemory
from cute_kernels.gemm.kernels.epilogue import Epilogue
from cute_kernels.gemm.kernels.feed import Feed, gather, gather_sources, load_async
from cute_kernels.gemm.kernels.limbs import leave_unless_chosen
from cute_kernels.gemm.kernels.mainloop import Task
from cute_kernels.gemm.kernels.row_store import RowStore
from cute_kernels.gemm.kernels.scheduler import Extent, Scheduler, Work


@cute.jit
def _fill(scheduler: Scheduler, feeds: Sequence[Feed], sources: Any, work: Work, k: Int32, cursor: Cursor) -> None:
    if k < scheduler.k_end:
        for i in cutlass.range_constexpr(len(feeds)):
            threads = 32 * scheduler.spec.math_warps
            if cutlass.const_expr(feeds[i].granule):
                thread = cute.arch.thread_idx()[0]
                places = gather_sources(feeds[i], sources[i], work, thread, threads)
                gather(feeds[i], sources[i], places, k, cursor.stage, thread, threads)
            else:
                load_async(feeds[i], sources[i], work, k, cursor.stage, threads)
    cute.arch.cp_async_commit_group()
    cursor.advance()


@cute.kernel
def async_kernel(
    spec: cutlass.Constexpr,
    functor: cutlass.Constexpr,
    mainloop_type: cutlass.Constexpr,
    feed_list: cutlass.Constexpr,
    sources: Any,
    extent: Extent,
    mOut: cute.Tensor,
    mBias: Any,
    mResidual: Any,
    scales: Any,
    mRange: Any,
) -> None:
    if cutlass.const_expr(mRange is not None):
        leave_unless_chosen(spec, mRange)
    scheduler = Scheduler(spec, extent)
    memory = SharedMemory(spec.shared_bytes)
    feeds = [feed.allocate(memory) for feed in feed_list]
    work = scheduler.tile(scheduler.first)
    follow_previous_kernel(spec.dependent_launch)
    mainloop = mainloop_type(Task(spec, [feed.tile for feed in feeds], work, scales))
    writing, reading = Cursor(spec.stages), Cursor(spec.stages)
    for k in cutlass.range(scheduler.k_begin, scheduler.k_begin + spec.stages - 1, unroll=1):
        _fill(scheduler, feeds, sources, work, k, writing)
    for k in cutlass.range(scheduler.k_begin, scheduler.k_end, unroll=1):
        cute.arch.cp_async_wait_group(spec.stages - 2)
        cute.arch.sync_threads()
        _fill(scheduler, feeds, sources, work, k + spec.stages - 1, writing)
        mainloop.multiply(reading.stage)
        reading.advance()
    mainloop.finish()
    RowStore(scheduler, Epilogue(functor, mOut, mBias, mResidual, spec.vector), memory).run(mainloop, work, 0)
