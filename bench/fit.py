"""Times the likeliest configs of many products, and fits the cost model's rates to rank them."""

from __future__ import annotations

import collections
import functools
import itertools
import math
import pprint
import random
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch

from bench.report import Report
from bench.shapes import DENSE, FITTED_DENSE, FITTED_LAYERS, LAYERS
from bench.sweep import Product, sweep
from cute_kernels.gemm import cost, rules
from cute_kernels.gemm.config import make_spec
from cute_kernels.gemm.rates import RATES

Trial = tuple[float, dict[str, float]]  # one config's microseconds and work
_TOKENS = (*rules.PACKED_STEPS, 777, 1024, 4096)
_LAYERS = LAYERS["tuned"] + LAYERS["also tuned"] + FITTED_LAYERS
_STEPS = 700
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


def _products(kind: str) -> Iterator[Product]:
    if kind == "int4":
        for n, k in _LAYERS:
            yield from (Product(kind, m, n, k) for m in _TOKENS)
        return
    if kind == "bf16":  # each step of a medium M, somewhere within it
        rng = random.Random(0)
        for (n, k), step in itertools.product(_LAYERS, rules.COARSE_STEPS):
            yield Product(kind, step - 8 * rng.randrange(8), n, k)
    for index, (m, n, k) in enumerate(DENSE["tuned"] + DENSE["also tuned"] + FITTED_DENSE):
        aligned = n % 16 == k % 16 == 0
        if kind == "8-bit":
            yield from [Product(("row", "block", "int8")[index % 3], m, n, k)] * aligned
            continue
        yield Product(kind, m, n, k)
        yield from [Product(kind, m, n, k, activation="sigmoid")] * (m > 512 and index % 5 == 0)
        yield from [Product(kind, m, n, k, transposed=True)] * (aligned and index % 5 == 2)


def run(folder: Path, kinds: Sequence[str], configs: int) -> None:
    families = collections.defaultdict(list)
    for product, times in sweep([product for kind in kinds for product in _products(kind)], configs):
        problem = product.problem()
        options = [(make_spec(config, problem), config.split_k or 1, problem) for config in times]
        trials = [(time, cost.work(*option)) for time, option in zip(times.values(), options, strict=True)]
        families[cost.family(options[0][0], problem)].append(trials)
    fitted = {family: fit(products, RATES[family]) for family, products in families.items()}
    rows = [{"family": name, "products": len(families[name]), "time lost": lost} for name, (_, lost) in fitted.items()]
    Report("fit", folder).table("The fitted choice beside the fastest config", rows)
    print("\nFor cute_kernels/gemm/rates.py:")
    pprint.pp({family: RATES[family] | rates for family, (rates, _) in fitted.items()})
