import math

import pytest
import torch

import cute_kernels as ck
from tests.rows.support import LAYOUTS, ROWS, assert_close, assert_same, fresh, label
from tests.support import BF16, FP16, FP32, randn

pytestmark = pytest.mark.gpu

REDUCTIONS = [
    *((shape, dtype, -1) for shape, dtype in ROWS),
    ((1500, 1024), BF16, None),
    ((1501, 1023), FP32, None),
    ((100,), FP16, None),
    ((), FP32, None),
    ((300, 4096), BF16, 0),
    ((2000, 4096), BF16, 0),
    ((1100, 16384), BF16, 0),
    ((4100, 4099), FP16, 0),
    ((140000, 128), BF16, 0),
    ((9000, 256), FP16, 0),
    ((200, 512), FP32, 0),
    ((20000, 64), BF16, 0),
    ((3001, 203), BF16, 0),
    ((4096, 1001), BF16, 0),  # an odd width whose rows are joined
    ((50000, 3), FP32, 0),
    ((3, 8200), BF16, 0),
    ((5, 1027), FP16, 0),
    ((1, 64), BF16, 0),
    ((6, 100, 24), FP32, 1),
    ((700, 4, 2), BF16, 1),
    ((20, 7, 49), FP32, (0, 2)),
    ((90, 7, 5, 8), BF16, (0, 2)),
    ((4, 5, 64), FP16, (0, 1)),
]


def assert_sum(x, dim, keepdim=False):
    slack = 3e-7 * x.double().abs().sum(dim, keepdim)
    assert_close(ck.sum(x, dim, keepdim), x.double().sum(dim, keepdim), slack)


def assert_softmax(x, dim):
    exact = x.double().softmax(dim)
    assert_close(ck.softmax(x, dim), exact, 5e-6 * exact + 1e-37)


@pytest.mark.parametrize(("shape", "dtype", "dim"), REDUCTIONS, ids=label)
def test_sum_and_amax(shape, dtype, dim):
    x = fresh(*shape, dtype=dtype, scale=0.25)
    assert_sum(x, dim)
    assert_sum(x.abs(), dim, keepdim=True)
    negative = -x.abs() - 1
    assert_same(ck.amax(negative, dim), negative.amax(() if dim is None else dim))


@pytest.mark.parametrize("dim", [0, 1, (0, 1)], ids=label)
def test_amin_absmax_and_nan(dim):
    x = fresh(70, 1000)
    assert_same(ck.amin(x.abs() + 1, dim), (x.abs() + 1).amin(dim))
    assert_same(ck.absmax(x, dim, True), x.abs().amax(dim, True))
    x[3, 999], x[5, 0], x[7] = math.nan, math.inf, -math.inf
    assert_same(ck.amax(x, dim), x.amax(dim))
    assert_same(ck.amin(x, dim), x.amin(dim))
    assert_same(ck.absmax(x, dim), x.abs().amax(dim))


@pytest.mark.parametrize("layout", [*LAYOUTS, "expanded"])
def test_any_layout(layout):
    x = LAYOUTS.get(layout, lambda x: x[:1].expand_as(x))(fresh(300, 264))
    for dim in (0, 1, None):
        assert_sum(x, dim)
    for dim in (0, 1):
        assert_softmax(x, dim)


def test_sums_stay_in_fp32():
    x = torch.full((2, 1 << 17), 16.0, dtype=FP16, device="cuda")
    x[:, 1 << 16 :] = -16
    assert ck.sum(x, 1).tolist() == [0, 0] and ck.sum(x.T.contiguous(), 0).tolist() == [0, 0]


@pytest.mark.parametrize("dim", [None, 0, 1])
def test_sums_repeat_bit_for_bit(dim):
    x = randn(40, 40000, dtype=FP32)
    first = ck.sum(x, dim)
    assert all(torch.equal(ck.sum(x, dim), first) for _ in range(20))


def test_the_sum_of_nothing_is_zero():
    x = fresh(0, 128)
    assert_same(ck.sum(x, 0), x.sum(0))
    assert_same(ck.sum(x), x.sum())


@pytest.mark.parametrize(
    ("shape", "dtype", "dim"),
    [
        *((shape, dtype, -1) for shape, dtype in ROWS),
        ((3000, 64), BF16, 0),
        ((700, 203), FP32, 0),
        ((2, 5, 999), FP16, 1),
        ((3, 40, 50), FP32, 1),
        ((), FP32, 0),
    ],
    ids=label,
)
def test_softmax(shape, dtype, dim):
    assert_softmax(fresh(*shape, dtype=dtype, scale=3), dim)


@pytest.mark.parametrize("columns", [100, 50257, 300001])
def test_softmax_of_masked_and_extreme_rows(columns):
    x = fresh(7, columns, dtype=FP32)
    x[0, : columns - 3] = -math.inf
    x[1] += 3e4
    x[2] = torch.finfo(FP32).min
    x[3] -= 3e4
    x[4], x[5, 1], x[6, -1] = -math.inf, math.inf, math.nan
    result, exact = ck.softmax(x), x[:4].double().softmax(-1)
    assert_close(result[:4], exact, 5e-6 * exact)
    assert result[4:].isnan().all()


@pytest.mark.parametrize(
    ("shape", "dim"), [((50, 256), -1), ((5, 1001), 1), ((2, 140000), 1), ((900, 96), 0)], ids=label
)
def test_softmax_gradient(shape, dim):
    x, grad = randn(*shape, dtype=FP32).requires_grad_(), randn(*shape, dtype=FP32)
    wide = x.detach().double().requires_grad_()
    ck.softmax(x, dim).backward(grad)
    wide.softmax(dim).backward(grad.double())
    assert_close(x.grad, wide.grad, 2e-5 * wide.detach().softmax(dim))


def test_a_second_derivative_is_refused():
    x = randn(5, 128).requires_grad_()
    (grad,) = torch.autograd.grad(ck.softmax(x).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="softmax_backward has no gradient"):
        grad.sum().backward()
