import math

import pytest
import torch

import cute_kernels as ck
from cute_kernels.rows import op, reference
from cute_kernels.runtime.hardware import find_gpu
from tests.rows.support import LAYOUTS, ROWS, assert_same, fresh, label
from tests.support import BF16, FP16, FP32, randn

pytestmark = pytest.mark.gpu


def assert_quantized(x, granularity, group_size=128):
    codes, scale = ck.quantize_fp8(x, granularity, group_size=group_size)
    assert_same(scale, reference.fp8_scale(x.double(), granularity, group_size).float())
    assert_same(codes.view(torch.uint8), reference.fp8_codes(x.float(), scale, group_size).view(torch.uint8))


def every_value(dtype):
    return torch.arange(-(1 << 15), 1 << 15, device="cuda").to(torch.int16).view(dtype)


@pytest.mark.parametrize(("shape", "dtype"), ROWS, ids=label)
def test_per_token(shape, dtype):
    assert_quantized(fresh(*shape, dtype=dtype), "token")


@pytest.mark.parametrize(
    ("shape", "dtype"), [((16, 4096), BF16), ((301, 4099), FP16), ((5,), FP32), ((), FP32)], ids=label
)
def test_per_tensor(shape, dtype):
    assert_quantized(fresh(*shape, dtype=dtype), "tensor")


@pytest.mark.parametrize(
    ("shape", "size"),
    [((300, 4096), 128), ((2, 9, 576), 128), ((7, 1001), 128), ((5, 100), 128), ((5, 96), 32), ((3, 50), 7)],
    ids=label,
)
def test_per_group(shape, size):
    assert_quantized(fresh(*shape), "group", size)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(layout):
    x = LAYOUTS[layout](fresh(300, 256))
    for granularity in ("tensor", "token", "group"):
        assert_quantized(x, granularity)


def test_a_row_of_zeros():
    x = fresh(3, 256)
    x[1] = 0
    codes, scale = ck.quantize_fp8(x)
    assert not codes[1].view(torch.uint8).any() and 0 < scale[1].item() < math.inf
    assert_quantized(x, "token")


@pytest.mark.parametrize(
    ("granularity", "shape"), [("tensor", (1,)), ("token", (9, 1)), ("token", ()), ("group", (9, 5))]
)
def test_given_scales(granularity, shape):
    scale, x = randn(*shape, dtype=FP32).abs() / 200 + 1e-3, fresh(9, 576)
    codes, returned = ck.quantize_fp8(x, granularity, scale=scale)
    assert returned is scale
    assert_same(codes, reference.fp8_codes(x.float(), scale))


@pytest.mark.parametrize(("granularity", "shape"), [("tensor", ()), ("token", (256, 1)), ("group", (256, 2))])
def test_every_value_saturates_and_rounds_as_a_division_does(granularity, shape):
    x = every_value(BF16).view(256, 256)
    codes, scale = ck.quantize_fp8(x, granularity, scale=0.3)
    assert_same(scale, torch.full(shape, 0.3, device="cuda"))
    assert_same(codes, reference.fp8_codes(x.float(), scale))


def test_gpus_without_the_fp8_instruction_give_the_same_codes(monkeypatch):
    x, gpu = every_value(FP16), find_gpu()
    older = type("Older", (type(gpu),), {"arch": gpu.arch})(80, gpu.processors, gpu.shared_bytes)
    monkeypatch.setattr(op, "find_gpu", lambda device: older)
    monkeypatch.setattr(op.plans, "entries", {})
    codes, scale = ck.quantize_fp8(x, "tensor", scale=1.0)
    assert_same(codes, reference.fp8_codes(x.float(), scale))


def test_rows_without_columns_get_a_scale():
    codes, scale = ck.quantize_fp8(fresh(3, 0))
    assert codes.shape == (3, 0) and scale.shape == (3, 1) and ((scale > 0) & scale.isfinite()).all()
