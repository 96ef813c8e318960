"""Every dense kernel family: its machine code, and its results."""

import re

import pytest
import torch

import cute_kernels as ck
from cute_kernels import GemmConfig
from layouts import Swizzle
from tests.products import cases, check_linear, check_matmul
from tests.support import BF16, FP16, FP32, meta, randn, sass

CONFIGS = {
    "naive": GemmConfig("naive"),
    "simt": GemmConfig("simt", (128, 128, 16)),
    "mma": GemmConfig("mma", (128, 128, 32)),
    "mma unswizzled": GemmConfig("mma", (64, 64, 64), swizzle=Swizzle(0, 4, 3)),
    "mma wide swizzle": GemmConfig("mma", (64, 64, 32), swizzle=Swizzle(3, 4, 3)),
    "mma split": GemmConfig("mma", (16, 64, 128), split_k=3, warps=(1, 2, 2)),
    "wgmma": GemmConfig("wgmma", (128, 128, 64)),
    "wgmma persistent": GemmConfig("wgmma", (128, 256, 64), persistent=True, cluster=(2, 1)),
    "wgmma tall": GemmConfig("wgmma", (256, 160, 64), persistent=True, cluster=(1, 2)),
    "wgmma odd eights": GemmConfig("wgmma", (128, 168, 64), persistent=True, cluster=(1, 2)),
    "wgmma odd eights swapped": GemmConfig("wgmma", (240, 128, 64), persistent=True, cluster=(2, 1), swap=True),
    "wgmma two teams": GemmConfig("wgmma", (128, 128, 64), persistent=True, cluster=(2, 1), teams=2, warps=(4, 1, 1)),
    "wgmma cluster split": GemmConfig("wgmma", (16, 64, 128), swap=True, split_k=3),
    "wgmma multicast split": GemmConfig("wgmma", (128, 128, 64), cluster=(1, 2), split_k=2),
    "wgmma scratch split": GemmConfig("wgmma", (64, 64, 64), split_k=11),
}
INSTRUCTIONS = {
    "naive": ["FFMA"],
    "simt": ["FFMA", "LDGSTS"],
    "mma": ["HMMA.16816", "LDSM", "LDGSTS"],
    "wgmma": ["HGMMA", "UTMALDG"],
}
FAMILIES = cases({name: CONFIGS[name] for name in ("simt", "mma", "wgmma persistent", "wgmma cluster split")})


@pytest.fixture
def tf32():
    before = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    yield
    torch.backends.cuda.matmul.fp32_precision = before


def product_code(record):
    assert record.stack_bytes == 0
    return sass(next(kernel for kernel in record.kernels if "gemm" in kernel.label))


@pytest.mark.parametrize("name", CONFIGS)
def test_machine_code(name):
    config = CONFIGS[name]
    code = product_code(ck.explain(ck.linear, meta(512, 4096), meta(512, 4096), config=config, arch="sm_90a"))
    for instruction in INSTRUCTIONS[config.kernel] + ["UTMASTG", "MULTICAST"] * bool(config.persistent):
        assert instruction in code
    assert ("HGMMA" in code) == (config.kernel == "wgmma")
    assert not re.search(r"\b(LDL|STL)\b", code)


@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_100", "sm_120"])
def test_other_architectures_get_mma_sync(arch):
    record = ck.explain(ck.linear, meta(4096, 4096), meta(4096, 4096), arch=arch)
    assert record.config.kernel == "mma"
    assert "HMMA.16816.F32.BF16" in product_code(record)


@pytest.mark.parametrize(("arch", "size"), [("sm_90a", 256), ("sm_80", 2048)])
def test_small_or_pre_hopper_fp32_uses_fma(arch, size):
    code = product_code(ck.explain(ck.matmul, *[meta(size, size, dtype=FP32)] * 2, arch=arch))
    assert "FFMA" in code
    assert "HGMMA" not in code and "HMMA" not in code


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_tf32_follows_torch(tf32, arch):
    x = meta(2048, 2048, dtype=FP32)
    assert re.search(r"HG?MMA\S*TF32", product_code(ck.explain(ck.linear, x, x, arch=arch)))


@pytest.mark.gpu
@pytest.mark.parametrize("config", cases(CONFIGS))
def test_results(config):
    for m, n, k in [(256, 512, 1024), (1, 8, 8), (300, 520, 1000), (77, 1048, 4104), (2600, 3848, 136)]:
        check_linear(randn(m, k), randn(n, k), config)


@pytest.mark.gpu
@pytest.mark.parametrize("config", cases(CONFIGS))
def test_epilogue_and_batches(config):
    a, b = randn(3, 200, 1000, dtype=FP16), randn(3, 328, 1000, dtype=FP16, scale=0.03).mT
    check_matmul(a, b, config, bias=randn(328, dtype=FP16), activation="silu", residual=randn(3, 200, 328, dtype=FP16))
    check_matmul(a, b[:1], config, bias=randn(328, dtype=FP16), activation="silu", residual=randn(328, dtype=FP16))
    check_matmul(a[0], b, config, bias=randn(328, dtype=FP16), activation="silu", residual=randn(200, 328, dtype=FP16))


@pytest.mark.gpu
@pytest.mark.parametrize("config", FAMILIES)
@pytest.mark.parametrize(("a_transposed", "b_transposed"), [(False, False), (True, False), (True, True)])
def test_transpositions(config, a_transposed, b_transposed):
    a = randn(1000, 264).T if a_transposed else randn(264, 1000)
    check_matmul(a, randn(392, 1000).T if b_transposed else randn(1000, 392), config)


@pytest.mark.gpu
@pytest.mark.parametrize("config", FAMILIES)
def test_odd_sizes(config):
    for m, n, k in [(127, 129, 131), (5, 1, 3), (515, 1027, 777)]:
        check_linear(randn(m, k), randn(n, k), config)


@pytest.mark.gpu
@pytest.mark.parametrize("config", cases({name: config for name, config in CONFIGS.items() if "wgmma" in name}))
def test_ragged_tiles_of_many_lengths(config):
    x, weight = randn(530, 1024), randn(560, 1024)
    nans = torch.full((2048, 1024), torch.nan, dtype=BF16, device="cuda")
    for m in range(1, 530, 7):
        ck.linear(nans, nans, config=config)  # for the lines of shared memory that stay stale
        check_linear(x[:m], weight[: 8 * (70 - m // 8)], config)


@pytest.mark.gpu
@pytest.mark.parametrize("parts", [2, 16, 17, 37])
@pytest.mark.parametrize(("m", "n"), [(20, 72), (300, 520), (300, 521)])
def test_sums_of_parts(parts, m, n):
    config = GemmConfig("mma", (64, 64, 64), split_k=parts)
    check_linear(randn(m, 4096), randn(n, 4096), config, bias=randn(n), residual=randn(m, n))


@pytest.mark.gpu
@pytest.mark.parametrize("config", cases({"default": None, "naive": GemmConfig("naive")}))
def test_fp32(config):
    for m, n, k in [(300, 520, 1000), (3, 257, 4099)]:
        check_matmul(randn(m, k, dtype=FP32), randn(k, n, dtype=FP32), config)


@pytest.mark.gpu
@pytest.mark.parametrize("config", cases({"mma": GemmConfig("mma"), "wgmma": GemmConfig("wgmma")}))
def test_tf32(tf32, config):
    for m, n, k in [(300, 520, 1000), (3, 257, 4099)]:
        check_matmul(randn(m, k, dtype=FP32), randn(k, n, dtype=FP32), config, term_error=2.0**-10)


@pytest.mark.gpu
@pytest.mark.parametrize("config", cases({"default": None, **CONFIGS}))
def test_partial_sums_stay_in_fp32(config):
    weight = torch.ones(128, 8192, dtype=FP16, device="cuda")
    weight[:, 4096:] = -1
    assert not ck.linear(torch.full((16, 8192), 16, dtype=FP16, device="cuda"), weight, config=config).any()


@pytest.mark.gpu
@pytest.mark.parametrize("config", cases({name: config for name, config in CONFIGS.items() if config.split_k}))
def test_split_products_repeat_exactly(config):
    x, weight = randn(48, 8192, dtype=BF16), randn(256, 8192)
    first = check_linear(x, weight, config)
    assert all(torch.equal(ck.linear(x, weight, config=config), first) for _ in range(100))
