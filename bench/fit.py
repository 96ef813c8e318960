"""Times the likeliest configs of many products, and fits the cost model's rates to rank them."""

from __future__ import annotations

import collections
import copy
import functools
import itertools
import math
import pprint
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

import cute_kernels as ck
from bench.report import Report, precompile_calls
from bench.shapes import DENSE, FITTED_DENSE, FITTED_LAYERS, LAYERS
from cute_kernels.gemm import cost, rules
from cute_kernels.gemm.config import GemmConfig, make_spec
from cute_kernels.gemm.inspection import plan_of
from cute_kernels.gemm.rates import RATES
from cute_kernels.runtime import timing

Trial = tuple[float, dict[str, float]]  # one config's microseconds and work
_TOKENS = (*rules.PACKED_STEPS, 777, 1024, 4096)
_CANDIDATES, _STEPS = 20, 700
_LEAST_RATE = 0.002


def fit(products: Sequence[Sequence[Trial]], start: Mapping[str, float]) -> tuple[dict[str, float], float]:
    """The rates, and the mean share of time that their choices lose against each product's fastest config."""
    names = list(products[0][0][1])
    pad = functools.partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
    work = pad(
        [torch.tensor([[float(amounts[name]) for name in names] for _, amounts in trials]) for trials in products]
    )
    real = pad([torch.ones(len(trials), dtype=torch.bool) for trials in products])
    logs = pad([torch.tensor([math.log(time) for time, _ in trials]) for trials in products], padding_value=20.0)
    behind = logs - logs.amin(1, keepdim=True)
    weights = real * (-3 * behind).exp()  # configs far behind need only stay there
    in_limit = torch.tensor([[name in limit for limit in cost.LIMITS] for name in names])
    terms = torch.cat((in_limit, ~in_limit.any(1, keepdim=True)), dim=1).float()
    log_rates = torch.tensor([math.log(max(start.get(name, 0), 0.02)) for name in names], requires_grad=True)
    optimiser = torch.optim.Adam([log_rates], 0.06)
    for step in range(_STEPS):
        times = work @ (terms * log_rates.exp()[:, None]) + 1e-6
        predicted = (times[..., :-1].norm(cost.SHARPNESS, dim=-1) + times[..., -1]).log()
        ranked = predicted.masked_fill(~real, 1e3)
        errors = predicted - logs
        bias = (errors * weights).sum(1, keepdim=True) / weights.sum(1, keepdim=True)
        loss = 4 * ((errors - bias).square() * weights).sum() / weights.sum() + 0.3 * bias.square().mean()
        if step > _STEPS / 3:  # once times are about right, the choice itself counts
            loss = loss + 0.4 * ((-ranked / 0.015).softmax(1) * (behind + 4 * behind.square())).sum(1).mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    lost = behind.gather(1, ranked.argmin(1, keepdim=True)).mean().expm1().item()
    rates = zip(names, log_rates.exp().tolist(), work.flatten(0, 1).any(0), strict=True)
    return {name: float(f"{rate:.2g}") for name, rate, used in rates if used and rate >= _LEAST_RATE}, lost


def _products(device: str) -> Iterator[tuple[torch.Tensor, Any, str | None]]:
    def matrix(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=device)

    for m, n, k in DENSE["tuned"] + DENSE["also tuned"] + FITTED_DENSE:
        for activation in (None, "sigmoid")[: 1 + (m > 512)]:
            yield matrix(m, k), matrix(n, k) * k**-0.5, activation
    for n, k in LAYERS["tuned"] + LAYERS["also tuned"] + FITTED_LAYERS:
        weight = ck.quantize(matrix(n, k) * k**-0.5)
        yield from ((matrix(m, k), weight, None) for m in _TOKENS)


def _configs(x: torch.Tensor, weight: Any, activation: str | None) -> list[GemmConfig]:
    problem = plan_of(ck.linear, x, weight, activation=activation).problem
    assert problem is not None
    return list(itertools.islice(rules.candidates(problem, rules.default_kernel(problem)), _CANDIDATES))


def _trials(x: torch.Tensor, weight: Any, activation: str | None) -> Iterator[tuple[str, Trial]]:
    weights = [copy.deepcopy(weight) for _ in range(timing.cold_copies(weight.nbytes))]
    problem = plan_of(ck.linear, x, weight, activation=activation).problem
    assert problem is not None

    def call(config: GemmConfig, i: int) -> None:
        ck.linear(x, weights[i], activation=activation, config=config)

    contenders = {config: (functools.partial(call, config), len(weights)) for config in _configs(x, weight, activation)}
    for config, time in timing.device_times(contenders, rounds=3).items():
        spec = make_spec(config, problem)
        yield cost.family(spec), (time, cost.work(spec, config.split_k or 1, problem))


def run(folder: Path) -> None:
    precompile_calls(
        (ck.linear, (x, weight), {"activation": activation, "config": config})
        for x, weight, activation in _products("meta")
        for config in _configs(x, weight, activation)
    )
    families = collections.defaultdict(list)
    for product in _products("cuda"):
        names, trials = zip(*_trials(*product), strict=True)
        families[names[0]].append(trials)
    fitted = {family: fit(products, RATES[family]) for family, products in families.items()}
    rows = [{"family": name, "products": len(families[name]), "time lost": lost} for name, (_, lost) in fitted.items()]
    Report("fit", folder).table("The fitted choice beside the fastest config", rows)
    print("\nFor cute_kernels/gemm/rates.py:")
    pprint.pp({family: RATES[family] | rates for family, (rates, _) in fitted.items()})
