"""Hopper's warp-specialised kernel: one warp feeds a ring of stages by TMA, and the math warps drain it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from cute_kernels.device import ptx
from cute_kernels.device.handle import Handle
from cute_kernels.device.ring import Cursor, Ring
from cute_kernels.device.shared import SharedMemory
from cute_kernels.gemm.kernels.epilogue import Epilogue
from cute_kernels.gemm.kernels.feed import (
    Feed,
    TmaLoad,
    gather,
    gather_sources,
    load_tma,
    prefetch_descriptors,
    prefetch_tma,
    source_index,
    tile_lines,
    tma_bytes,
)
from cute_kernels.gemm.kernels.limbs import leave_unless_chosen
from cute_kernels.gemm.kernels.mainloop import Task
from cute_kernels.gemm.kernels.row_store import RowStore
from cute_kernels.gemm.kernels.scheduler import Extent, Job, Scheduler, Turns, Work
from cute_kernels.gemm.kernels.tails import Handover
from cute_kernels.gemm.kernels.tma_store import TmaStore

# A block that fills its multiprocessor starts late, and more early reads would only delay its first activations.
_LONE_EARLY_STAGES = 2


class Route(NamedTuple):
    """What all of a job's stages have in common. Beside busy math warps, a longer loop would hold the stages back."""

    job: Job
    lines: list  # of each feed that TMA loads
    size: Int32  # the bytes that TMA delivers
    places: list  # of each gathered feed


class Producer(Handle):
    def __init__(
        self, scheduler: Scheduler, ring: Ring, feeds: Sequence[Feed], tmas: Sequence[TmaLoad], scales: tuple
    ) -> None:
        self.scheduler, self.ring, self.feeds, self.tmas = scheduler, ring, feeds, tmas
        self.scales, self.gathered = scales, feeds[len(tmas) :]
        self.reads_early = any(feed.sealed for feed in feeds)

    def route(self, job: Job) -> Route:
        work = job.work
        lines = [tile_lines(feed, tma, work) for feed, tma in zip(self.feeds, self.tmas, strict=False)]
        size = sum(tma_bytes(feed, self.scheduler, count) for feed, count in zip(self.feeds, lines, strict=False))
        places = [gather_sources(f, self.scales[f.side], work, cute.arch.lane_idx(), 32) for f in self.gathered]
        return Route(job, lines, ptx.pinned(Int32(size)), places)

    def open(self, route: Route, k: Int32, stage: Int32) -> None:
        for feed, places in zip(self.gathered, route.places, strict=True):
            gather(feed, self.scales[feed.side], places, k, stage, cute.arch.lane_idx(), 32)
        if self.gathered:
            self.ring.expect_async_copies(stage)
        self.ring.expect(stage, route.size)

    def load(self, route: Route, k: Int32, stage: Int32, sealed: bool) -> None:
        """The sealed operands, which open the stage, or the others."""
        if sealed:
            self.open(route, k, stage)
        for feed, tma, lines in zip(self.feeds, self.tmas, route.lines, strict=False):
            if feed.sealed == sealed:
                load_tma(feed, tma, self.scheduler, route.job.work, lines, k, stage, self.ring.full + stage)

    def prefetch(self, work: Work, k: Int32) -> None:
        for feed, tma in zip(self.feeds, self.tmas, strict=False):
            if feed.read_once:
                prefetch_tma(feed, tma, self.scheduler, work, k)

    def prepared(self, job: Job) -> Job:
        """Warms the gains that the math warps start a job with."""
        spec = self.scheduler.spec
        if spec.weights is not None and spec.kernel == "wgmma":
            row = cutlass.min(32 * cute.arch.lane_idx(), spec.tile[0] - 1) + job.work.row * spec.tile[0]
            gains = self.scales[0]
            place = source_index(spec.gate_run * spec.gated, cutlass.min(row, gains.shape[0] - 1), gains.shape[0])
            ptx.prefetch((gains.iterator + place).toint())
        return job

    @cute.jit
    def load_job(self, cursor: Cursor, route: Route, loaded: Int32 = 0) -> None:
        for k in cutlass.range(route.job.k_begin + loaded, route.job.k_end, unroll=1):
            self.ring.wait_empty(cursor)
            # From here the next kernel's early reads last until this one has ended, so memory never idles.
            if k == route.job.k_end - self.ring.stages:
                cute.arch.griddepcontrol_launch_dependents()
            self.load(route, k, cursor.stage, sealed=True)
            self.load(route, k, cursor.stage, sealed=False)
            cursor.advance()

    @cute.jit
    def run(self, job: Job, handover: Any) -> None:
        """The producer warp's whole life, from the block's first job on."""
        scheduler, ring = self.scheduler, self.ring
        cursor, route = Cursor(ring.stages), self.route(job)
        ahead = Int32(0)  # stages whose sealed operands were requested while the previous kernel still ran
        if cutlass.const_expr(self.reads_early):
            ahead = cutlass.min(
                job.k_end - job.k_begin, ring.stages if scheduler.spec.blocks > 1 else _LONE_EARLY_STAGES
            )
            for stage in cutlass.range(ahead, unroll=1):
                self.load(route, job.k_begin + stage, stage, sealed=True)
        elif cutlass.const_expr(scheduler.spec.read_once):  # L2 stays coherent with what that kernel still writes
            for k in cutlass.range(job.k_begin, cutlass.min(job.k_end, job.k_begin + _LONE_EARLY_STAGES), unroll=1):
                self.prefetch(job.work, k)
        cute.arch.griddepcontrol_wait()
        if job.k_end - ring.stages < job.k_begin + ahead:
            cute.arch.griddepcontrol_launch_dependents()
        for _ in cutlass.range(ahead, unroll=1):
            self.load(route, job.k_begin + cursor.stage, cursor.stage, sealed=False)
            cursor.advance()
        self.load_job(cursor, route, ahead)
        for index in cutlass.range(1, scheduler.jobs, unroll=1):
            self.load_job(cursor, self.route(self.prepared(scheduler.job(index))))
        if cutlass.const_expr(handover is not None):
            if scheduler.owns:
                own_tail = scheduler.job(scheduler.jobs)
                if not handover.arrives(own_tail):
                    self.load_job(cursor, self.route(own_tail))
        if cutlass.const_expr(ring.peers > 1):  # other blocks still signal these barriers
            for _ in cutlass.range(ring.stages, unroll=1):
                ring.wait_empty(cursor)
                cursor.advance()


def _allocate(memory: SharedMemory, feeds: Sequence[Feed], least: int) -> list[Feed]:
    placed = [feed.allocate(memory) for feed in feeds]
    memory.take(max(0, least - memory.used), 1)
    return placed


@cute.kernel
def tma_kernel(
    spec: cutlass.Constexpr,
    functor: cutlass.Constexpr,
    mainloop_type: cutlass.Constexpr,
    feed_list: cutlass.Constexpr,
    tmas: Any,
    store_tmas: Any,
    extent: Extent,
    mOut: cute.Tensor,
    mBias: Any,
    mResidual: Any,
    scales: Any,
    mRange: Any,
    mTails: Any,
    patience: Int32,
) -> None:
    warp = cute.arch.warp_idx()
    scheduler = Scheduler(spec, extent)
    memory = SharedMemory(spec.shared_bytes)
    feeds = _allocate(memory, feed_list, spec.partial_bytes)
    tiles = [feed.tile for feed in feeds]
    if cutlass.const_expr(spec.store_rounds):
        store: Any = TmaStore(spec, functor, memory, mOut, mBias, store_tmas)
    else:
        store = RowStore(scheduler, Epilogue(functor, mOut, mBias, mResidual, spec.vector), memory)
    ring = Ring(memory, spec.stages, spec.team_warps, scheduler.peers, scheduler.first_peer)
    producer = Producer(scheduler, ring, feeds, tmas, scales)
    handover: Any = Handover(scheduler, memory, mTails, patience) if cutlass.const_expr(spec.stream_k) else None

    if warp == spec.math_warps:
        prefetch_descriptors(*[each for tma in tmas for each in (tma.whole, tma.last, tma.narrow)])
        ring.initialise()
        if cutlass.const_expr(store.ring is not None):
            store.ring.initialise()
        if cutlass.const_expr(spec.stream_k and scheduler.peers > 1):
            handover.ring.initialise()
    first_job = scheduler.job(Int32(0))
    cute.arch.sync_threads()
    if cutlass.const_expr(mRange is not None):
        leave_unless_chosen(spec, mRange)
    if cutlass.const_expr(scheduler.peers > 1):
        cute.arch.cluster_arrive_relaxed()
        cute.arch.cluster_wait()

    if warp >= spec.math_warps:
        if cutlass.const_expr(spec.trades_registers):
            cute.arch.setmaxregister_decrease(spec.traded_registers[0])
        if warp == spec.math_warps:
            producer.run(first_job, handover)
        elif warp == spec.math_warps + 1:
            if cutlass.const_expr(spec.store_rounds):
                store.serve(scheduler)
            if cutlass.const_expr(spec.stream_k):
                handover.announce()
        if cutlass.const_expr(not spec.store_rounds):
            store.stand_by()
    else:
        if cutlass.const_expr(spec.trades_registers):
            cute.arch.setmaxregister_increase(spec.traded_registers[1])
        if cutlass.const_expr(spec.scaling is not None):  # a main loop starts by reading scales
            cute.arch.griddepcontrol_wait()
        cursor, turns = Cursor(spec.stages), Turns(spec)
        index, jobs = turns.team, scheduler.jobs
        cursor.skip(turns.team * (scheduler.k_end - scheduler.k_begin))
        while index < jobs:
            job = scheduler.job(index) if cutlass.const_expr(spec.store_rounds or spec.stream_k) else first_job
            mainloop = mainloop_type(Task(spec, tiles, job.work, scales))
            if cutlass.const_expr(not spec.store_rounds):
                cute.arch.griddepcontrol_wait()
                store.prepare(job.work)
            turns.take(index > 0, index + 1 < jobs)
            mainloop.run(ring, cursor, job.k_end - job.k_begin, turns)
            if cutlass.const_expr(spec.stream_k):
                complete = handover.settle(mainloop, job)
                if complete:
                    store.run(mainloop, job.work, cutlass.min(index, scheduler.stored - 1))
                elif job.head:
                    jobs += 1
            else:
                store.run(mainloop, job.work, index)
            if cutlass.const_expr(spec.teams > 1):
                cursor.skip(job.k_end - job.k_begin)
            index += spec.teams
