"""Inputs and comparisons for the row and elementwise ops."""

import torch

from cute_kernels import reference
from tests.support import BF16, FP16, FP32, misaligned, poison_allocator, randn

# They reach every tiling: a row in a thread, a warp, a block, a cluster and several passes, whole and ragged.
ROWS = [
    ((1, 4096), BF16),
    ((700, 4096), BF16),
    ((2, 33, 576), FP16),
    ((5000, 64), BF16),
    ((37, 127), FP16),
    ((301, 4099), BF16),
    ((40, 1001), FP32),
    ((300, 5120), FP32),
    ((9, 1), FP32),
    ((1000, 3), BF16),
    ((19, 20), FP16),
    ((5, 14336), BF16),
    ((3, 9001), FP32),
    ((20, 50257), BF16),
    ((2, 131072), FP16),
    ((3, 300001), BF16),
    ((4100, 4096), BF16),  # large enough to prefetch
    ((340, 50257), BF16),
]

# The same values as `x`, a matrix, in another layout.
LAYOUTS = {
    "misaligned": misaligned,
    "transposed": lambda x: x.mT.contiguous().mT,
    "every other column": lambda x: torch.stack((x, x), -1).flatten(-2)[..., ::2],
    "column slice": lambda x: torch.cat((x, x, x), -1)[..., x.shape[-1] : 2 * x.shape[-1]],
    "odd pitch": lambda x: torch.cat((x, x[..., :3]), -1)[..., :-3],
}


def label(value):
    return "x".join(map(str, value)) if isinstance(value, tuple) else str(value).removeprefix("torch.")


def fresh(*shape, dtype=BF16, scale=1.0):
    """Random, and the memory that the next results get is poisoned."""
    x = randn(*shape, dtype=dtype, scale=scale)
    poison_allocator(max(4 * x.nbytes, 1 << 20))
    return x


def assert_close(result, exact, slack=None):
    """Within one rounding of the float64 result, and `slack` for the fp32 arithmetic."""
    assert result.shape == exact.shape
    excess = reference.worst_excess(result, exact, 2e-6 * exact.abs() if slack is None else slack)
    if not excess <= 1:
        worst = int((result.double() - exact).abs().nan_to_num(torch.inf).argmax())
        found, wanted = result.flatten()[worst].item(), exact.flatten()[worst].item()
        raise AssertionError(f"off by {excess:.3g} times the bound; element {worst} is {found}, not {wanted}")


def assert_same(result, expected):
    """Equal in dtype, shape and every value, NaN too."""
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    a, b = (x.float() if x.is_floating_point() and x.itemsize < 4 else x for x in (result, expected))
    wrong = ((a != b) & ((a == a) | (b == b))).flatten().nonzero()
    if len(wrong):
        first = int(wrong[0])
        raise AssertionError(f"{len(wrong)} differ; element {first} is {a.flatten()[first]}, not {b.flatten()[first]}")
