"""How preparing data and a rank's memory grow with the size of a text.

    python benchmarks/data_scaling.py [--text FILE] [--megabytes 20 200] [--tokenizer ID]

Each text is made of lines drawn at random from FILE. It is prepared twice, each time in a fresh
process and timed without the imports, and then trained on.
"""

import argparse
import multiprocessing
import os
import random
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics

import isotrain

MIB = 2**20


def write_text(path: Path, lines: list[str], size: int) -> None:
    draw = random.Random(size)
    with path.open("wb") as file:
        while file.tell() < size:
            file.write("".join(draw.choices(lines, k=1000)).encode())


def prepare(overrides: list[str]) -> dict[str, float]:
    from isotrain.compose.compose import compose
    from isotrain.data.prepare import prepare_data
    from isotrain.model.description import describe

    config = compose(overrides)
    model = describe(config.model)
    wall, cpu = time.perf_counter(), time.process_time()
    data = prepare_data(config, model.tokenizer, model.config)
    return {
        "seconds": time.perf_counter() - wall,
        "cpu": time.process_time() - cpu,
        "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
        "cached": data.counts["cached"],
    }


def prepare_afresh(overrides: list[str]) -> dict[str, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(prepare, overrides).result()


def measure(text: Path, tokenizer: str, steps: int) -> dict[str, float]:
    overrides = ["recipe=tiny", f"data.train={text}", "data.eval=null", "data.seq_len=256"]
    overrides += [f"model.tokenizer={tokenizer}", "train.global_batch=4", f"train.steps={steps}"]
    first, second = prepare_afresh(overrides), prepare_afresh(overrides)
    if first["cached"] or not second["cached"]:
        raise SystemExit("The first start must tokenize, and the second must not.")
    run = isotrain.train(
        [*overrides, "run.sample=null", "cluster.threads=1", f"run.dir={text.with_suffix('.run')}"]
    )
    return {
        "first start, s": first["seconds"],
        "first start, CPU s": first["cpu"],
        "second start, s": second["seconds"],
        "preparing process, MiB": first["peak"] / MIB,
        "rank, MiB": run.summary["peak_memory_bytes"] / MIB,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, help="default: Python's own documentation")
    parser.add_argument("--megabytes", type=float, nargs=2, default=[20, 200])
    parser.add_argument("--tokenizer", default="bytes")
    parser.add_argument("--steps", type=int, default=300)
    arguments = parser.parse_args()
    source = arguments.text.read_text("utf-8") if arguments.text else "\n".join(topics.values())
    results = []
    with tempfile.TemporaryDirectory() as folder:
        os.environ["ISOTRAIN_CACHE"] = folder
        for megabytes in arguments.megabytes:
            text = Path(folder) / f"{megabytes:g}.txt"
            write_text(text, source.splitlines(keepends=True), int(megabytes * 1e6))
            results.append(measure(text, arguments.tokenizer, arguments.steps))
    small, large = results
    print("| | {:g} MB | {:g} MB | ratio |\n|---|---|---|---|".format(*arguments.megabytes))
    for name in small:
        print(
            f"| {name} | {small[name]:.2f} | {large[name]:.2f} | {large[name] / small[name]:.2f} |"
        )


if __name__ == "__main__":
    main()
