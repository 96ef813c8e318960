"""The ops inside torch: graphs, streams, devices, the compiler and autograd, with dense and quantised weights."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import cute_kernels as ck
from cute_kernels import reference
from cute_kernels.gemm import inspection, registered
from cute_kernels.gemm.inspection import plan_of
from tests.products import ACTIVATIONS, assert_product
from tests.support import BF16, FP32, meta, randn

gpu = pytest.mark.gpu
both_kinds = pytest.mark.parametrize("packed", [False, True], ids=["dense", "int4"])


def layer(n, k, packed):
    """A weight, and the check of a product with it."""
    dense = randn(n, k, scale=k**-0.5)
    weight = ck.quantize(dense) if packed else dense
    matrix = weight.dequantize().T if packed else dense.T
    return weight, lambda y, x, **epilogue: assert_product(y, x, matrix, term_error=packed * 2.0**-8, **epilogue)


def test_fake_tensors_get_shapes_and_dtypes():
    with FakeTensorMode():
        a, b = (torch.empty(shape, dtype=BF16, device="cuda") for shape in ((2, 1, 5, 8), (3, 8, 7)))
        result = ck.matmul(a, b, out_dtype=FP32)
    assert (result.shape, result.dtype, result.device.type) == ((2, 3, 5, 7), FP32, "cuda")


@both_kinds
def test_compiler_sees_one_op(packed):
    graphs = []
    weight = ck.quantize(meta(64, 128)) if packed else meta(64, 128)
    config = ck.GemmConfig("mma", stages=3)

    def backend(graph, _):
        graphs.append(graph)
        return graph

    compiled = torch.compile(
        lambda x: ck.linear(x, weight, activation="relu", config=config), backend=backend, fullgraph=True, dynamic=True
    )
    assert [compiled(meta(m, 128)).shape for m in (5, 7, 9)] == [(5, 64), (7, 64), (9, 64)]
    assert len(graphs) == 1 and "cute_kernels" in graphs[0].code


def test_gradients_use_no_torch_product():
    def gradients(*inputs):
        return torch.autograd.grad(ck.linear(*inputs, activation="gelu").sum(), inputs)

    code = make_fx(gradients)(*(meta(*shape).requires_grad_() for shape in ((2, 4, 8), (16, 8), (16,)))).code
    assert code.count("torch.ops.cute_kernels") == 5 and "aten.mm" not in code


@gpu
@both_kinds
@pytest.mark.parametrize("k", [4096, 4099])
def test_graph_replay_sees_new_input(packed, k):
    (weight, check), x = layer(256, k, packed), randn(4, k)
    ck.linear(x, weight)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = ck.linear(x, weight)
    x.copy_(randn(4, k))
    out.fill_(torch.nan)
    graph.replay()
    check(out, x)


@gpu
@both_kinds
def test_side_stream_behind_a_slow_producer(packed):
    (weight, check), x, later = layer(256, 4096, packed), randn(4, 4096), randn(4, 4096)
    ck.linear(x, weight)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        out = ck.linear(x.copy_(later), weight)
    torch.cuda.synchronize()
    check(out, later)


@gpu
@both_kinds
def test_a_thread_that_has_made_no_cuda_call(packed):
    (weight, check), x, out = layer(256, 512, packed), randn(40, 512), randn(40, 256)
    ck.linear(-x, weight, out=out)
    with ThreadPoolExecutor(1) as pool:
        check(pool.submit(ck.linear, x, weight, out=out).result(), x)


@gpu
@both_kinds
def test_one_layer_on_two_streams(packed):
    weight, _ = layer(128, 8192, packed)
    xs = randn(1, 8192), randn(64, 8192)
    serial = [ck.linear(x, weight) for x in xs]
    streams, results = [torch.cuda.Stream() for _ in xs], ([], [])
    torch.cuda.synchronize()
    for _ in range(1000):
        for x, stream, kept in zip(xs, streams, results, strict=True):
            with torch.cuda.stream(stream):
                kept.append(ck.linear(x, weight))
    torch.cuda.synchronize()
    assert all((torch.stack(kept) == first).all() for kept, first in zip(results, serial, strict=True))


@gpu
@both_kinds
@pytest.mark.parametrize("m", [1, 64, 2048])
def test_a_chain_of_products_that_reuse_memory(packed, m):
    """Each kernel starts before the one ahead of it ends, and must neither read nor write too early."""
    weight, start = layer(2048, 2048, packed)[0], randn(m, 2048)

    def chain(between):
        x = start
        for _ in range(12):
            x = ck.linear(x, weight)
            between()
        return x

    expected, graph = chain(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = chain(lambda: None)
    for _ in range(10):
        graph.replay()
        assert torch.equal(result, expected)


@gpu
def test_a_weight_written_just_before():
    x, a, b, weight = randn(4, 1024), randn(1024, 4096, scale=0.1), randn(1024, 4096, scale=0.1), randn(1024, 1024)
    for _ in range(5):
        a.neg_()
        assert_product(ck.linear(x, ck.linear(a, b, out=weight)), x, weight.T)


@gpu
def test_runs_on_the_tensors_own_device():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x, weight = randn(4, 64).to("cuda:1"), randn(32, 64)
    with pytest.raises(ValueError, match="one device"):
        ck.linear(x, weight)
    assert_product(ck.linear(x, weight.to("cuda:1")), x, weight.T.to("cuda:1"))


@gpu
@both_kinds
def test_compile_fullgraph(packed):
    (weight, check), bias = layer(256, 512, packed), randn(256)
    compiled = torch.compile(lambda x: ck.linear(x, weight, bias, activation="silu"), fullgraph=True, dynamic=True)
    for m in (1, 7):
        x = randn(m, 512)
        check(compiled(x), x, bias=bias, activation="silu")


@gpu
@pytest.mark.parametrize("op", ["matmul", "linear", "quantized_linear"])
def test_opcheck(op):
    x, weight = randn(16, 128).requires_grad_(), [randn(128, 128).requires_grad_()]
    if op == "quantized_linear":
        storage = ck.quantize(weight[0])._storage
        weight = [*storage.arrays, storage.header]
    torch.library.opcheck(getattr(torch.ops.cute_kernels, op), (x, *weight, None, None, None, None, None, "add"))


def assert_gradients(ours, theirs, inputs):
    wide = [tensor.double().requires_grad_() for tensor in inputs]
    result = ours(*[tensor.requires_grad_() for tensor in inputs])
    grad = torch.randn_like(result)
    exact = torch.autograd.grad(theirs(*wide), wide, grad.double())
    for found, wanted in zip(torch.autograd.grad(result, inputs, grad), exact, strict=True):
        assert found.shape == wanted.shape
        assert (found - wanted).abs().max() <= 0.01 * wanted.abs().max()
        assert reference.relative_error(found, wanted) < 6e-3


@gpu
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_linear_gradients(activation):
    assert_gradients(
        lambda x, w, bias, residual: ck.linear(x, w, bias, activation=activation, residual=residual),
        lambda x, w, bias, residual: ACTIVATIONS[activation](x @ w.T + bias) + residual,
        [randn(2, 24, 64), randn(40, 64, scale=0.2), randn(40), randn(24, 40)],
    )


@gpu
@pytest.mark.parametrize(("a", "b"), [((2, 1, 24, 64), (3, 64, 40)), ((64,), (64, 40)), ((24, 64), (64,))])
def test_matmul_gradients(a, b):
    assert_gradients(ck.matmul, torch.matmul, [randn(*a), randn(*b)])


@gpu
def test_gradient_through_a_quantised_weight():
    weight, _ = layer(200, 256, True)
    matrix = weight.dequantize(torch.float64).T
    assert_gradients(
        lambda x: ck.linear(x, weight, activation="silu"), lambda x: ACTIVATIONS["silu"](x @ matrix), [randn(24, 256)]
    )


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_named_activations_are_not_taken_for_elementwise_ops(activation):
    """`ck.sigmoid` is registered as a functor under the same name."""
    x, weight = meta(4, 64).requires_grad_(), meta(32, 64)
    assert activation in registered._fields("linear", x, weight, None, None, activation, None, None, "add")
    assert torch.autograd.grad(ck.linear(x, weight, activation=activation).sum(), x)[0].shape == x.shape


def test_no_silently_cut_graph():
    x, weight = meta(4, 64).requires_grad_(), meta(32, 64)
    with pytest.raises(ValueError, match="x requires grad"):
        ck.linear(x, weight, out=meta(4, 32))
    with pytest.raises(RuntimeError, match="functor"):
        ck.linear(x, weight, activation=lambda v: v * v).sum().backward()


@gpu
def test_autocast():
    x, weight = randn(24, 64, dtype=FP32), randn(40, 64, dtype=FP32)
    with torch.autocast("cuda", BF16):
        result = ck.linear(x, weight)
    assert result.dtype == BF16
    assert_product(result, x.to(BF16), weight.to(BF16).T)


@gpu
def test_autotune_sets_the_default(monkeypatch, tmp_path):
    monkeypatch.setenv("CUTE_KERNELS_CACHE", str(tmp_path))
    monkeypatch.setattr(inspection, "_MOST_CANDIDATES", 3)
    (weight, check), x = layer(520, 264, False), randn(3, 264)
    best = ck.autotune(ck.linear, x, weight)
    assert plan_of(ck.linear, x, weight).config == best
    check(ck.linear(x, weight), x)
