"""A ring of shared-memory stages between one producer warp and consumer warps, on mbarriers."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64

from cute_kernels.device import ptx
from cute_kernels.device.handle import Handle
from cute_kernels.device.shared import SharedMemory


class Cursor(Handle):
    """One warp's place in a ring: the stage, and the parity of the lap."""

    def __init__(self, stages: int) -> None:
        self.stages = stages
        self.state = cute.make_rmem_tensor(2, Int32)
        self.state.fill(0)

    @property
    def stage(self) -> Int32:
        return self.state[0]

    @property
    def lap(self) -> Int32:
        return self.state[1]

    def advance(self) -> None:
        wraps = self.stage == self.stages - 1
        self.state[1] = self.lap ^ Int32(wraps)
        self.state[0] = Int32(cutlass.select_(wraps, Int32(0), self.stage + 1))

    def skip(self, count: Int32) -> None:
        laps, stage = (self.stage + count) // self.stages, (self.stage + count) % self.stages
        self.state[0], self.state[1] = stage, self.lap ^ (laps & 1)


class Place(NamedTuple):
    """A place that is worked out, where a `Cursor` would be stepped."""

    stage: Int32
    lap: Int32


class Ring(Handle):
    """With multicast, `peers` blocks from cluster rank `first_peer` on fill each other's stages.

    One lane signals for its warp. With `by_lanes`, for stages that plain stores fill, each signals for itself.
    """

    def __init__(
        self,
        memory: SharedMemory,
        stages: int,
        consumers: int,
        peers: int = 1,
        first_peer: Int32 = 0,
        by_lanes: bool = False,
    ):
        self.lanes = 32 if by_lanes else 1  # of a warp, that signal
        self.stages, self.consumers, self.peers, self.first_peer = stages, consumers, peers, first_peer
        self.full = cute.recast_ptr(memory.take(8 * stages, 8), dtype=Int64)
        self.empty = cute.recast_ptr(memory.take(8 * stages, 8), dtype=Int64)

    @cute.jit
    def initialise(self) -> None:
        """By one warp, before a barrier that all users of the ring pass."""
        with cute.arch.elect_one():
            for stage in cutlass.range_constexpr(self.stages):
                cute.arch.mbarrier_init(self.full + stage, self.lanes)
                cute.arch.mbarrier_init(self.empty + stage, self.consumers * self.peers * self.lanes)
        cute.arch.mbarrier_init_fence()

    def wait_empty(self, cursor: Cursor | Place) -> None:
        """Passes at once on the first lap."""
        cute.arch.mbarrier_wait(self.empty + cursor.stage, cursor.lap ^ 1)

    @cute.jit
    def expect(self, stage: Int32, size: Int32) -> None:
        """The stage is full once TMA has delivered `size` bytes to it."""
        if cutlass.const_expr(self.lanes > 1):
            cute.arch.mbarrier_arrive_and_expect_tx(self.full + stage, Int32(cute.arch.lane_idx() == 0) * size)
        else:
            with cute.arch.elect_one():
                cute.arch.mbarrier_arrive_and_expect_tx(self.full + stage, size)

    def expect_async_copies(self, stage: Int32) -> None:
        """By a whole warp, before `expect`: the stage also waits for its lanes' `cp.async`s so far."""
        ptx.asm("cp.async.mbarrier.arrive.shared.b64 [$0];", [], Int32((self.full + stage).toint()), ordered=True)
        cute.arch.sync_warp()

    def wait_full(self, cursor: Cursor | Place) -> None:
        cute.arch.mbarrier_wait(self.full + cursor.stage, cursor.lap)

    @cute.jit
    def release(self, stage: Int32, wanted: Boolean = True) -> None:
        """By each consumer warp, when it has finished with the stage."""
        lane = cute.arch.lane_idx()
        if (lane < self.peers * self.lanes) & wanted:
            cute.arch.mbarrier_arrive(self.empty + stage, self.peer(lane))

    def peer(self, index: Int32) -> Int32 | None:
        return self.first_peer + index if self.peers > 1 else None
