import pytest
import torch

import cute_kernels as ck
from cute_kernels.rows import op, reference
from tests.rows.support import assert_close, assert_same, fresh, label
from tests.support import BF16, FP16, FP32, Guarded, misaligned, randn

pytestmark = pytest.mark.gpu
both_pairings = pytest.mark.parametrize("interleaved", [False, True])


def arange(*bounds):
    return torch.arange(*bounds, device="cuda")


def assert_rotated(result, x, positions, rotary_dim=None, interleaved=False, base=10000.0):
    tables = reference.rope_tables(positions, x.shape[-1] if rotary_dim is None else rotary_dim, base)
    assert_close(
        result, reference.rope(x.double(), *tables, interleaved), 2e-6 * x.double().abs().amax(-1, keepdim=True)
    )


@both_pairings
@pytest.mark.parametrize(
    ("shape", "dtype", "rotary_dim"),
    [
        ((2, 300, 9, 128), BF16, None),
        ((1, 8, 64), FP16, None),
        ((2, 2, 7, 3, 128), FP32, None),
        ((11, 4, 96), BF16, 48),
        ((11, 4, 72), BF16, 32),
        ((11, 4, 80), FP16, 20),
        ((11, 3, 7), FP32, 6),
    ],
    ids=label,
)
def test_from_a_start_far_out(shape, dtype, rotary_dim, interleaved):
    x, out, start = randn(*shape, dtype=dtype), Guarded(shape, dtype), 1_000_000
    ck.rope(x, start, rotary_dim=rotary_dim, interleaved=interleaved, out=out.tensor)
    assert_rotated(out.tensor, x, arange(start, start + shape[-3]), rotary_dim, interleaved)
    assert out.intact()
    assert_same(ck.rope(x, start, rotary_dim=rotary_dim, interleaved=interleaved, out=x), out.tensor)


def test_each_start_reuses_one_plan_and_position_zero_changes_nothing():
    x = fresh(1, 8, 64, dtype=FP16)
    assert_same(ck.rope(x), x)
    planned = sum(map(len, op.plans.entries.values()))
    for start in (1, 77, -5, 1 << 31):
        assert_rotated(ck.rope(x, start), x, arange(start, start + 1))
    assert sum(map(len, op.plans.entries.values())) == planned


@pytest.mark.parametrize(
    ("shape", "dtype"), [((3, 10), torch.int64), ((10,), torch.int32), ((3, 1), torch.int64)], ids=label
)
def test_given_positions(shape, dtype):
    x, positions = fresh(3, 10, 4, 64, dtype=FP32), torch.randint(2_000_000, shape, dtype=dtype, device="cuda")
    assert_rotated(ck.rope(x, positions=positions, base=5e5), x, positions, base=5e5)


def test_any_layout():
    x = randn(2, 10, 4, 64)
    qkv = torch.cat((x, x, x), 2)
    for view in (misaligned(x), x.transpose(1, 2).contiguous().transpose(1, 2), x.mT.contiguous().mT, qkv[:, :, 4:8]):
        assert_rotated(ck.rope(view, 3), x, arange(3, 13))
        assert_rotated(ck.rope(view, 3, out=view), x, arange(3, 13))
    assert torch.equal(qkv[:, :, :4], x) and torch.equal(qkv[:, :, 8:], x)


@both_pairings
@pytest.mark.parametrize("form", ["pairs", "twice", "side by side", "misaligned", "batched"])
def test_given_tables(form, interleaved):
    x, cos, sin = randn(2, 10, 4, 80), *randn(2, *(2,) * (form == "batched"), 50, 32, dtype=FP32)
    twice = [t.repeat_interleave(2, -1) if interleaved else torch.cat((t, t), -1) for t in (cos, sin)]
    forms = {
        "twice": twice,
        "side by side": torch.cat((cos, sin), -1),
        "misaligned": [misaligned(cos), misaligned(sin)],
    }
    options = {"cos_sin": forms.get(form, (cos, sin)), "rotary_dim": 64, "interleaved": interleaved}
    positions = torch.randint(50, (10,), device="cuda")
    for found, rows in (
        (ck.rope(x, 40, **options), arange(40, 50)),
        (ck.rope(x, positions=positions, **options), positions),
    ):
        exact = reference.rope(x.double(), cos[..., rows, :].double(), sin[..., rows, :].double(), interleaved)
        assert_close(found, exact, 2e-6)


def test_a_position_outside_the_tables_gives_nan():
    x, tables = randn(4, 2, 64), (randn(5, 32), randn(5, 32))
    result = ck.rope(x, positions=torch.tensor([4, 5, -1, 1 << 40], device="cuda"), cos_sin=tables)
    assert result[0].isfinite().all() and result[1:].isnan().all()


@both_pairings
def test_gradient(interleaved):
    x, grad = randn(2, 10, 4, 96, dtype=FP32).requires_grad_(), randn(2, 10, 4, 96, dtype=FP32)
    wide = x.detach().double().requires_grad_()
    ck.rope(x, 500, rotary_dim=64, interleaved=interleaved).backward(grad)
    reference.rope(wide, *reference.rope_tables(arange(500, 510), 64), interleaved).backward(grad.double())
    assert_close(x.grad, wide.grad, 1e-5)


def test_tables_have_no_gradient():
    x, cos = randn(4, 2, 64), randn(4, 32).requires_grad_()
    with pytest.raises(RuntimeError, match="cos_sin has no gradient"):
        ck.rope(x, cos_sin=(cos, cos)).sum().backward()
