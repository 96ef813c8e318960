"""Stream-K's hand-over: a helper block's sums over the tail of a tile's K reach the tile's owner through scratch.

No block depends on another's progress. An owner that has looked for its tail a fixed number of times sets its own
sums aside and multiplies the tail itself, which gives the same bits. A pair that shares its loads does so together.

The scratch is never cleared. A flag counts only while it holds one of two 64-bit marks, and whichever block comes
second wipes the mark.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from cute_kernels.device import ptx
from cute_kernels.device.handle import Handle
from cute_kernels.device.ring import Place, Ring
from cute_kernels.device.shared import SharedMemory
from cute_kernels.gemm.kernels.mainloop import Mainloop
from cute_kernels.gemm.kernels.scheduler import Job, Scheduler

# Both halves of each are signalling NaNs, which no arithmetic makes.
_GIVEN, _GIVEN_UP = 0x7F93A5C6_7FA1D3B7, 0x7F8B6E59_7FB4C82D
_BARRIER = 4


def _look(flag: Int64) -> Int64:
    return ptx.asm("ld.acquire.gpu.global.b64 $0, [$1];", [Int64], flag, ordered=True)[0]


def _exchange(flag: Int64, mark: int, order: str) -> Int64:
    return ptx.asm(f"atom.{order}.gpu.global.exch.b64 $0, [$1], $2;", [Int64], flag, Int64(mark), ordered=True)[0]


def _wipe(flag: Int64) -> None:
    ptx.asm("st.relaxed.gpu.global.b64 [$0], 0;", [], flag, ordered=True)


class Handover(Handle):
    """`scratch` has a row for each tile of the last wave: the helper's sums, room for the owner's, and the flag."""

    def __init__(self, scheduler: Scheduler, memory: SharedMemory, scratch: cute.Tensor, patience: Int32) -> None:
        self.scheduler, self.spec, self.scratch, self.patience = scheduler, scheduler.spec, scratch, patience
        if scheduler.peers > 1:
            self.ring, self.inbox = Ring(memory, 1, 1), Int32(memory.take(4, 4).toint())

    def address(self, job: Job, section: Any) -> Int64:
        return (
            Int64(self.scratch[self.scheduler.shared_index(job), None].iterator.toint())
            + section * self.spec.sums_bytes
        )

    def meet(self, vote: Any) -> Boolean:
        """A barrier of the math warps and one other. Whether any thread voted yes."""
        threads = 32 * self.spec.math_warps + 32
        barrier = f"barrier.cta.red.or.aligned.pred q, {_BARRIER}, {threads}, p;"
        text = f"{{ .reg .pred p, q; setp.ne.b32 p, $1, 0; {barrier} selp.b32 $0, 1, 0, q; }}"
        cute.arch.sync_warp()
        return cute.arch.make_warp_uniform(ptx.asm(text, [Int32], Int32(vote), ordered=True)[0]) != 0

    @cute.jit
    def announce(self) -> None:
        """By a helper's spare warp, so that its math warps need not wait for their stores."""
        for index in cutlass.range(self.scheduler.stored, self.scheduler.jobs, unroll=1):
            flag = self.address(self.scheduler.job(index), 2)
            self.meet(False)
            if cute.arch.lane_idx() == 0:
                if _exchange(flag, _GIVEN, "release") == _GIVEN_UP:
                    _wipe(flag)

    @cute.jit
    def arrives(self, job: Job) -> Boolean:
        """By an owner's producer warp, while the math warps finish the head."""
        flag, seen, looks = self.address(job, 2), Int64(0), self.patience
        if cute.arch.lane_idx() == 0:
            while (looks > 0) & (seen != _GIVEN):
                seen, looks = _look(flag), looks - 1
            if seen != _GIVEN:
                seen = _exchange(flag, _GIVEN_UP, "acquire")
            if seen == _GIVEN:
                _wipe(flag)
        given = Int32(seen == _GIVEN)
        if cutlass.const_expr(self.scheduler.peers > 1):
            given &= self.trade(given)
        return self.meet(given)

    def trade(self, word: Int32) -> Int32:
        """The first lane's, for that of the pair's other block."""
        self.ring.expect(0, 4)
        barrier, first = Int32(self.ring.full.toint()), cute.arch.lane_idx() == 0
        ptx.send_to_peer(1 - self.scheduler.peer, self.inbox, [word.bitcast(Float32)], barrier, first)
        self.ring.wait_full(Place(0, 0))
        return ptx.load_shared(self.inbox, 1)[0]

    def places(self, first: Int64) -> list[tuple[int, Int64]]:
        """Of each four of this thread's sums."""
        first += 16 * cute.arch.thread_idx()[0]
        return [(i, first + i * 4 * 32 * self.spec.math_warps) for i in range(0, self.spec.accumulators, 4)]

    def set_aside(self, sums: cute.Tensor, first: Int64) -> None:
        for i, place in self.places(first):
            values = [sums[i + j] for j in range(4)]
            ptx.asm("st.global.cg.v4.f32 [$0], {$1, $2, $3, $4};", [], place, *values, ordered=True)

    def add(self, sums: cute.Tensor, first: Int64) -> None:
        load = "ld.global.cg.v4.f32 {$0, $1, $2, $3}, [$4];"
        for i, place in self.places(first):
            for j, value in enumerate(ptx.asm(load, [Float32] * 4, place, ordered=True)):
                sums[i + j] = ptx.asm("add.rn.f32 $0, $1, $2;", [Float32], sums[i + j], value)[0]

    @cute.jit
    def settle(self, mainloop: Mainloop, job: Job) -> Boolean:
        """By the math warps, after a job. Whether the accumulators now hold all of this block's K."""
        owner = self.scheduler.owns
        complete = Boolean(True)
        if job.head | job.tail:
            complete = owner
            if job.head:
                complete = self.meet(False)
            if complete:
                self.add(mainloop.accumulators, self.address(job, Int32(job.tail)))
            else:
                self.set_aside(mainloop.accumulators, self.address(job, Int32(owner)))
                if not owner:
                    self.meet(False)
        return complete
