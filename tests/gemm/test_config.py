import dataclasses
import random

import pytest

import cute_kernels as ck
from cute_kernels import GemmConfig
from cute_kernels.gemm import tuned
from cute_kernels.gemm.inspection import plan_of
from cute_kernels.runtime.hardware import REFERENCE_GPUS
from layouts import Swizzle
from tests.support import BF16, FP16, FP32, meta


def chosen(m, n, k, **keywords):
    return plan_of(ck.linear, meta(m, k), meta(n, k), arch="sm_90a", **keywords).config


def test_large_products_are_persistent_with_multicast():
    config = chosen(8192, 8192, 8192)
    assert config.kernel == "wgmma" and config.persistent and config.cluster != (1, 1)


def test_skinny_products_split_k():
    assert chosen(128, 128, 65536).split_k >= 8


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (28672, 4096), (3584, 18944)])
def test_a_sweep_of_m_needs_a_handful_of_kernels(packed, n, k):
    weight = ck.quantize(meta(n, k)) if packed else meta(n, k)
    plans = [plan_of(ck.linear, meta(m, k), weight, arch="sm_90a") for m in range(1, 513)]
    assert len({launch.kernel for plan in plans for launch in plan.launches}) <= (18 if packed else 12)


@pytest.mark.parametrize("arch", REFERENCE_GPUS)
def test_every_product_gets_a_config_that_fits(arch):
    rng = random.Random(0)
    for _ in range(60):
        m, n, k = (int(2 ** rng.uniform(0, 15)) for _ in range(3))
        x = meta(m, k, dtype=rng.choice([BF16, FP16, FP32]))
        weight = x.new_empty(n, k)
        if x.dtype != FP32 and rng.random() < 0.5:
            scales = weight.to(rng.choice([BF16, FP32]))
            weight = ck.quantize(scales, rng.choice([4, 8]), rng.choice([32, 64, 128, -1]), rng.random() < 0.5)
        plan = plan_of(ck.linear, x, weight, arch=arch, residual=rng.choice([None, x.new_empty(m, n)]))
        assert plan.spec.shared_bytes <= REFERENCE_GPUS[arch].shared_per_block()
        assert plan_of(ck.linear, x, weight, arch=arch, config=plan.config).config == plan.config


@pytest.mark.parametrize("kernel", ["wgmma", "mma", "simt"])
@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_a_named_kernel_runs_any_m_or_says_why_not(kernel, dtype):
    for m in (1, 17, 64, 65, 600):
        x, config = meta(m, 64, dtype=dtype), GemmConfig(kernel)
        if (kernel, dtype) == ("mma", FP32):
            with pytest.raises(ValueError, match="only where torch allows tf32"):
                plan_of(ck.linear, x, x, config=config, arch="sm_90a")
        else:
            assert plan_of(ck.linear, x, x, config=config, arch="sm_90a").config.kernel == kernel


def test_a_partial_config_is_completed():
    config = chosen(512, 512, 512, config=GemmConfig("mma", stages=3))
    assert (config.kernel, config.stages) == ("mma", 3) and config.tile and config.warps


def test_a_tuned_config_is_read_from_the_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("CUTE_KERNELS_CACHE", str(tmp_path))
    plan = plan_of(ck.linear, meta(100, 512), meta(512, 512), arch="sm_90a", config=GemmConfig("mma"))
    tuned.keep(plan.problem, plan.config)
    assert chosen(100, 512, 512) == chosen(101, 512, 512) == plan.config != chosen(100, 1024, 512)
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[5:])
    assert chosen(100, 512, 512).kernel == "wgmma"


def test_configs_are_frozen_values():
    assert {GemmConfig(tile=[64, 64, 64]), GemmConfig(tile=(64, 64, 64))} == {GemmConfig(tile=(64, 64, 64))}
    with pytest.raises(dataclasses.FrozenInstanceError):
        GemmConfig().stages = 2


@pytest.mark.parametrize(
    ("error", "fields"),
    [
        (ValueError, {"kernel": "cublas"}),
        (TypeError, {"tile": (64, 64)}),
        (ValueError, {"stages": 0}),
        (TypeError, {"split_k": 2.0}),
        (TypeError, {"persistent": 1}),
        (TypeError, {"swizzle": 3}),
        (ValueError, {"swizzle": Swizzle(3, 3, 3)}),
    ],
)
def test_bad_fields(error, fields):
    with pytest.raises(error, match=f"^{next(iter(fields))} is"):
        GemmConfig(**fields)


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (GemmConfig("wgmma", (128, 256, 64), stages=8), "shared memory"),
        (GemmConfig("wgmma", (256, 256, 64), stages=2, persistent=True), "accumulators"),
        (GemmConfig("mma", (96, 64, 64)), "power of two"),
        (GemmConfig("mma", cluster=(2, 1)), "multicast needs wgmma"),
        (GemmConfig("wgmma", swizzle=Swizzle(2, 4, 3)), "take a swizzle"),
    ],
)
def test_configs_that_cannot_run_say_why(config, reason):
    with pytest.raises(ValueError, match=reason):
        chosen(512, 512, 512, config=config)


def test_wgmma_needs_hopper():
    with pytest.raises(ValueError, match="need sm_90"):
        plan_of(ck.linear, meta(64, 64), meta(64, 64), config=GemmConfig("wgmma"), arch="sm_80")
