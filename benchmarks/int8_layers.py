"""Times one int8 layer beside fp32, bf16, bitsandbytes and torchao, on the CPU or on CUDA.

    python benchmarks/int8_layers.py [--device cuda] [--tokens 512] [--widths 2048 4096]

Each line compares layers whose inputs have one type: int8 with fp32 inputs beside an fp32 layer,
and with bf16 inputs beside a bf16 one.

Every time includes quantising the inputs, and in mode=train the weights as well, on every pass.
"""

import argparse
import copy
import logging
import statistics
import time
from collections.abc import Callable

import bitsandbytes
import cpuinfo
import torch
from torch import nn

from isotrain_plugins.int8.backends.choice import choose
from isotrain_plugins.int8.layers import FrozenLinear, TrainedLinear
from isotrain_plugins.int8.measure import outlier_columns, outlier_count

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
OUTLIER_FEATURES = 8  # inputs that pass bitsandbytes' threshold, as in a language model
ENOUGH_SECONDS = 3.0  # a slow contender gets no more rounds after this long
Work = Callable[[], object]


def machine(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    features, info = torch.cpu.get_capabilities(), cpuinfo.get_cpu_info()
    wanted = ("avx2", "avx_vnni", "avx512_vnni", "avx512_bf16", "amx_int8")
    flags = ", ".join(name if features.get(name) else f"no {name}" for name in wanted)
    name = f"{info.get('brand_raw')} (family {info.get('family')}, model {info.get('model')})"
    return f"{name}, {torch.get_num_threads()} threads, {flags}"


def timed(
    works: dict[str, Work],
    device: torch.device,
    rounds: int,
    best: bool,
    enough: float = ENOUGH_SECONDS,
) -> dict[str, float]:
    """Contenders take turns, so that a drift in the machine's speed touches all alike."""
    repeats = 20 if device.type == "cuda" else 1

    def once(work: Work) -> float:
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - start) / repeats

    for work in works.values():
        work()
    times = {name: [] for name in works}
    for _ in range(rounds):
        for name, work in works.items():
            if sum(times[name]) < enough:
                times[name].append(once(work))
    return {name: (min if best else statistics.median)(values) for name, values in times.items()}


def linear8bit(layer: nn.Linear, device: torch.device) -> nn.Module:
    peer = bitsandbytes.nn.Linear8bitLt(
        layer.in_features, layer.out_features, layer.bias is not None, False, threshold=6.0
    )
    peer.load_state_dict(layer.state_dict())
    return peer.requires_grad_(False).to(device)


def torchao_layers(layer: nn.Linear) -> dict[str, nn.Module]:
    try:
        from torchao import quantization
        from torchao.prototype import quantized_training
    except ImportError:
        return {}
    configs = {
        "frozen": quantization.Int8DynamicActivationInt8WeightConfig(),
        "train": quantized_training.Int8MixedPrecisionTrainingConfig(grad_weight=False),
    }
    layers = {mode: nn.Sequential(copy.deepcopy(layer)) for mode in configs}
    for mode, config in configs.items():
        quantization.quantize_(layers[mode], config)
    return layers


def forward(layer: nn.Module, x: torch.Tensor) -> Work:
    layer.eval()
    return torch.no_grad()(lambda: layer(x))


def with_backward(layer: nn.Module, x: torch.Tensor) -> Work:
    x, gradient = x.clone().requires_grad_(), torch.randn_like(x)
    wanted = [x, *(p for p in layer.parameters() if p.requires_grad)]

    def work() -> object:
        if isinstance(layer, TrainedLinear):
            layer.forget()
        return torch.autograd.grad(layer(x), wanted, gradient)

    layer.train()
    return work


def show(title: str, seconds: dict[str, float]) -> None:
    ours = seconds["isotrain"]
    times = ", ".join(f"{name} {1000 * value:.2f}" for name, value in seconds.items())
    speeds = ", ".join(
        f"{v / ours:.2f}x {name}" for name, v in seconds.items() if name != "isotrain"
    )
    print(f"{title}\n  ms: {times}\n  isotrain is {speeds}", flush=True)


def compare(width: int, precision: str, arguments: argparse.Namespace, backend) -> None:
    device, dtype = arguments.device, DTYPES[precision]
    layer = nn.Linear(width, width, device=device, dtype=dtype)
    nn.init.normal_(layer.weight, std=0.02)
    x = torch.randn(arguments.tokens, width, device=device, dtype=dtype)
    x[:, torch.randperm(width)[:OUTLIER_FEATURES]] *= 20
    columns = outlier_columns(x, outlier_count("auto", width))
    torchao = torchao_layers(layer)

    on_gpu = device.type == "cuda"
    trained = {
        precision: (layer, x),
        "isotrain": (TrainedLinear(layer.weight, layer.bias, backend, two_copies=on_gpu), x),
    }
    still = copy.deepcopy(layer).requires_grad_(False)
    ours = FrozenLinear(still.weight.shape, still.weight.float, columns, still.bias, backend)
    frozen = {
        precision: (still, x),
        "isotrain": (ours, x),
        "bitsandbytes": (linear8bit(layer, device), x.half() if on_gpu else x),
    }
    inference = dict(frozen)
    if torchao:
        inference["torchao"] = (torchao["frozen"], x)
        trained["torchao"] = (torchao["train"], x)

    for title, contenders, kind in (
        (f"frozen, {len(columns)} outliers, forward", inference, forward),
        ("frozen, with backward", frozen, with_backward),
        ("mode=train, with backward", trained, with_backward),
    ):
        if kind is with_backward and precision == "bf16" and not arguments.bf16_backward:
            continue
        works = {
            name: kind(*pair) for name, pair in contenders.items() if name not in arguments.skip
        }
        seconds = timed(works, device, arguments.rounds, arguments.best)
        show(f"width {width}, {precision}: {title}", seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--widths", type=int, nargs="+", default=[2048, 4096])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--best", action="store_true", help="the best round, not the median")
    parser.add_argument(
        "--skip", nargs="+", default=[], choices=[*DTYPES, "bitsandbytes", "torchao"]
    )
    parser.add_argument(
        "--no-bf16-backward",
        dest="bf16_backward",
        action="store_false",
        help="without bf16 instructions, these passes take minutes",
    )
    arguments = parser.parse_args()
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    torch.manual_seed(0)
    backend = choose(arguments.device, arguments.backend).backend
    print(f"{machine(arguments.device)}; {arguments.tokens} tokens; back end {backend.name}")
    print("bitsandbytes: Linear8bitLt, int8 weights, threshold 6; eval mode for the forward alone")
    print("torchao, if installed: eager; dynamic int8 (frozen) and int8 mixed precision (train)")
    for width in arguments.widths:
        for precision in (name for name in DTYPES if name not in arguments.skip):
            compare(width, precision, arguments, backend)


if __name__ == "__main__":
    main()
