"""`scaled_mm`: e4m3 and int8 codes with fp32 scales."""

import pytest
import torch

import cute_kernels as ck
from cute_kernels import GemmConfig, reference
from cute_kernels.gemm.inspection import plan_of
from tests.products import assert_product, cases
from tests.support import FP32, Guarded, meta, poison_allocator, randn, sass

E4M3, INT8 = torch.float8_e4m3fn, torch.int8
CONFIGS = {
    "mma": GemmConfig("mma"),
    "persistent": GemmConfig("wgmma", (256, 128, 128), persistent=True, cluster=(1, 2)),
    "uneven tile": GemmConfig("wgmma", (128, 160, 128), persistent=True),
    "swapped split": GemmConfig("wgmma", (48, 64, 256), swap=True, split_k=3),
    "one warpgroup": GemmConfig("wgmma", (64, 192, 128), persistent=True),
    "scratch split": GemmConfig("wgmma", (64, 64, 128), split_k=9),
}
gpu = pytest.mark.gpu
both_codes = pytest.mark.parametrize("dtype", [E4M3, INT8], ids=["e4m3", "int8"])


def scale_shapes(kind, m, n, k):
    runs, blocks = -(-k // 128), -(-n // 128)
    return {
        "tensor": [(), (1,)],
        "row": [(m, 1), (1, n)],
        "mixed": [(1, 1), (1, n)],
        "block": [(m, runs), (runs, blocks)],
    }[kind]


def operands(m, n, k, dtype, kind, device="cuda"):
    codes = [(torch.randn(rows, k, device=device) * 40).clamp(-128, 127).to(dtype) for rows in (m, n)]
    scales = [(torch.rand(shape, device=device) + 0.2) / (40 * k**0.25) for shape in scale_shapes(kind, m, n, k)]
    return codes[0], codes[1].T, *scales


def check(a, b, scale_a, scale_b, config=None, out_dtype=torch.bfloat16, **epilogue):
    out = Guarded((len(a), b.shape[1]), out_dtype)
    poison_allocator()
    ck.scaled_mm(a, b, scale_a, scale_b, out=out.tensor, out_dtype=out_dtype, config=config, **epilogue)
    left, right = reference.scaled_operands(a, b, scale_a, scale_b)
    assert_product(out.tensor, left, right, term_error=2.0**-11 * (a.dtype == E4M3), **epilogue)
    assert out.intact()


@pytest.mark.parametrize(
    ("arch", "dtype", "instruction"),
    [
        ("sm_90a", E4M3, "QGMMA"),
        ("sm_90a", INT8, "IGMMA"),
        ("sm_89", E4M3, "QMMA"),
        ("sm_120", E4M3, "QMMA"),
        ("sm_80", INT8, "IMMA"),
    ],
)
def test_machine_code(arch, dtype, instruction):
    record = ck.explain(ck.scaled_mm, *operands(4096, 4096, 4096, dtype, "block", "meta"), arch=arch)
    assert record.stack_bytes == 0 and len(record.kernels) == 1
    assert instruction in sass(record.kernels[0])


def test_bad_arguments():
    a, b, scale_a, scale_b = operands(4, 256, 512, E4M3, "block", "meta")
    for error, message, arguments in [
        (TypeError, "a's dtype is torch.float32", (a.float(), b, scale_a, scale_b)),
        (TypeError, "a is float8_e4m3fn but b is int8", (a, b.to(INT8), scale_a, scale_b)),
        (TypeError, "scale_a's dtype", (a, b, scale_a.half(), scale_b)),
        (TypeError, "scale_b is a float", (a, b, scale_a, 1.0)),
        (ValueError, r"or \[4, 4\] and \[4, 2\]", (a, b, scale_a, scale_b.T)),
        (ValueError, r"they need \[M, K\]", (a[None], b, scale_a, scale_b)),
    ]:
        with pytest.raises(error, match=message):
            plan_of(ck.scaled_mm, *arguments)
    with pytest.raises(ValueError, match="e4m3 needs tensor cores from sm_89"):
        plan_of(ck.scaled_mm, a, b, scale_a, scale_b, arch="sm_80")
    with pytest.raises(RuntimeError, match="scaled_mm has no gradient"):
        ck.scaled_mm(a, b, scale_a, scale_b, bias=meta(256).requires_grad_()).sum().backward()


def test_it_compiles_whole():
    compiled = torch.compile(ck.scaled_mm, backend="aot_eager", fullgraph=True, dynamic=True)
    for m in (1, 7):
        assert compiled(*operands(m, 256, 512, E4M3, "block", "meta")).shape == (m, 256)


@gpu
@pytest.mark.hopper
@both_codes
@pytest.mark.parametrize("kind", ["row", "block"])
def test_stream_k(kind, dtype):
    arguments = operands(1000, 1200, 8192, dtype, kind)
    config = GemmConfig("wgmma", (128, 128, 128), persistent=True, stream_k=True)
    assert plan_of(ck.scaled_mm, *arguments, config=config).spec.stream_k
    check(*arguments, config)


@gpu
@both_codes
@pytest.mark.parametrize("config", cases(CONFIGS))
def test_every_kind_of_scale(config, dtype):
    for kind in ("tensor", "row", "mixed", "block"):
        for m, n, k in [(300, 520, 1168), (1, 8, 16), (2600, 2048, 272)]:
            check(*operands(m, n, k, dtype, kind), config)


@gpu
@pytest.mark.parametrize(("dtype", "kind"), [(E4M3, "row"), (E4M3, "block"), (INT8, "row")])
@pytest.mark.parametrize("m", [1, 100, 2000])
def test_default_configs(dtype, kind, m):
    check(*operands(m, 4096, 2048, dtype, kind))


@gpu
def test_odd_sizes_strides_and_the_epilogue():
    a, b, scale_a, scale_b = operands(127, 129, 259, E4M3, "block")
    epilogue = {"bias": randn(129), "activation": "silu", "residual": randn(127, 129)}
    check(a, b.contiguous(), scale_a.T.contiguous().T, scale_b.T.contiguous().T, **epilogue)
    one = torch.ones((), device="cuda")
    assert ck.scaled_mm(a[:0], b, one, one).shape == (0, 129)
    assert torch.equal(ck.scaled_mm(a[:, :0], b[:0], one, one, bias=epilogue["bias"])[5], epilogue["bias"])


@gpu
def test_e4m3_stays_accurate_over_a_long_k():
    """Left in the tensor cores, these all-positive sums would lose several per cent."""
    a, b = (torch.rand(rows, 32768, device="cuda").to(E4M3) for rows in (2048, 2048))
    one = torch.ones((), device="cuda")
    result = ck.scaled_mm(a, b.T, one, one, out_dtype=FP32)
    assert reference.relative_error(result, a.double() @ b.double().T) < 1e-3


@gpu
def test_int8_sums_do_not_overflow():
    a, one = torch.full((64, 1 << 18), -128, dtype=INT8, device="cuda"), torch.ones((), device="cuda")
    assert (ck.scaled_mm(a, a.T, one, one, config=GemmConfig(split_k=1)) == 2.0**32).all()
