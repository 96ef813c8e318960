"""Stream-K: the blocks that a last wave leaves idle multiply the ends of the other blocks' K."""

from __future__ import annotations

import math
from typing import NamedTuple

from cute_kernels.gemm.spec import KernelSpec
from cute_kernels.runtime.views import ceil_div

# In cycles of a multiprocessor
_DECODE = 14  # beside each wgmma on packed weights
_GIFT, _GIFT_BYTES = 400, 40  # to store a tail's sums: a fixed time, and bytes a cycle
_FLIGHT = 1500  # until their owner can know of them


class Tails(NamedTuple):
    units: int  # that the last wave holds
    helpers: int  # blocks, or pairs
    length: int  # of a tail, in tiles of K

    @property
    def each(self) -> int:
        """The tails that the busiest helper takes."""
        return ceil_div(self.units, self.helpers)


def _stage_cycles(spec: KernelSpec) -> float:
    columns = spec.tile[1]
    return spec.stage_instructions * (columns / 2 + _DECODE if spec.weights else max(columns / 2, 16 + columns / 4))


def share_tails(spec: KernelSpec, units: int, steps: int, processors: int) -> Tails | None:
    """For units of `steps` tiles of K, each a block's or a pair's. None where helpers would gain nothing.

    A tail is as long as lets a helper's last one arrive just before its owner needs it.
    """
    slots = processors // math.prod(spec.multicast)
    last = units % slots
    if not last or (units > slots and not spec.store_rounds):
        return None
    tails = Tails(last, min(slots - last, last), 0)
    lead = (tails.each * (_GIFT + spec.sums_bytes / _GIFT_BYTES) + _FLIGHT) / _stage_cycles(spec)
    even = max(0, int((steps - lead) / (tails.each + 1)))
    length = min(even, even + 1, key=lambda length: max(steps - length, tails.each * length + lead))
    return tails._replace(length=length) if length > 0 else None
