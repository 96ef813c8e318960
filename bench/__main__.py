"""`python -m bench`."""

import argparse
import importlib
from pathlib import Path

import torch


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench", description="Times cute-kernels beside its peers.")
    commands = parser.add_subparsers(dest="command", required=True)
    timed = argparse.ArgumentParser(add_help=False)
    timed.add_argument("--out", type=Path, default=Path("results"), help="folder for JSON and plots (default: results)")
    dense = commands.add_parser("gemm", parents=[timed], help="dense products beside cuBLAS")
    dense.add_argument("--layer", type=Path, help="a file from `layer`, in place of downloading the model")
    packed = commands.add_parser("quant", parents=[timed], help="int4 and int8 weights beside their peers")
    packed.add_argument("--peers-compiled", action="store_true", help="skip filling the peers' caches")
    commands.add_parser("scaled", parents=[timed], help="FP8 and int8 products beside torch's")
    commands.add_parser("fp32", parents=[timed], help="fp32 products beside cuBLAS")
    commands.add_parser("gated", parents=[timed], help="the fused gated product beside cuBLAS and one more kernel")
    steps = commands.add_parser("ladder", parents=[timed], help="the steps from naive to wgmma")
    steps.add_argument("--size", type=int, default=4096)
    by_rows = commands.add_parser("rows", parents=[timed], help="norms, softmax, reductions and elementwise ops")
    by_rows.add_argument("--only", nargs="+", metavar="WORD", help="the ops whose names hold one of these words")
    tiles = commands.add_parser("swizzle", parents=[timed], help="the mma kernel with each shared-memory swizzle")
    tiles.add_argument("swizzles", nargs="*", help="on byte addresses, such as 'S<3,4,3>' (default: all four)")
    tiles.add_argument("--size", type=int, default=4096)
    commands.add_parser("banks", parents=[timed], help="the bank-conflict model beside ncu's counters")
    commands.add_parser("sanitize", help="every kernel family under compute-sanitizer's memcheck and racecheck")
    commands.add_parser("rules", parents=[timed], help="the default config beside the fastest, on unseen shapes")
    rates = commands.add_parser("fit", parents=[timed], help="fit the cost model's rates")
    kinds = ["bf16", "8-bit", "int4"]
    rates.add_argument("--only", nargs="+", choices=kinds, default=kinds, help="these kinds of product")
    rates.add_argument("--configs", type=int, default=40, help="to time for each product (default: 40)")
    commands.add_parser("host", parents=[timed], help="the host's time for one eager call")
    commands.add_parser("model", parents=[timed], help="a model of Llama 3 8B's shape in int4 beside bf16")
    quality = commands.add_parser("perplexity", help="a small trained model, dense and quantised, on the CPU")
    quality.add_argument("--text", type=Path, help="default: Python's language reference")
    commands.add_parser("layer", help="save a real layer for a GPU host with no network").add_argument(
        "file", type=Path
    )
    options = parser.parse_args()
    if options.command not in ("layer", "perplexity") and not torch.cuda.is_available():
        parser.exit(1, "bench: no CUDA GPU found, and nothing can be timed without one\n")

    from bench import banks, fit, fp32, gated, gemm, host, ladder, quant, real_layer, rows, sanitize, scaled, swizzle

    torch.manual_seed(0)
    {
        "gemm": lambda: gemm.run(options.out, options.layer),
        "quant": lambda: quant.run(options.out, options.peers_compiled),
        "scaled": lambda: scaled.run(options.out),
        "fp32": lambda: fp32.run(options.out),
        "gated": lambda: gated.run(options.out),
        "ladder": lambda: ladder.run(options.out, options.size),
        "rows": lambda: rows.run(options.out, options.only),
        "swizzle": lambda: swizzle.run(options.out, options.size, options.swizzles),
        "banks": lambda: banks.run(options.out),
        "sanitize": sanitize.run,
        "rules": lambda: importlib.import_module("bench.sweep").run(options.out),
        "fit": lambda: fit.run(options.out, options.only, options.configs),
        "host": lambda: host.run(options.out),
        "model": lambda: importlib.import_module("bench.model").run(options.out),
        "perplexity": lambda: importlib.import_module("bench.perplexity").run(options.text),
        "layer": lambda: real_layer.save(options.file),
    }[options.command]()


if __name__ == "__main__":
    main()
