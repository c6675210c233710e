"""How time and memory grow with the prompts, and the peak memory of loading. Each runs in its own process.

python benchmarks/scaling.py [--model NAME] [--load FOLDER]
"""

import argparse
import resource
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor

import psutil
import torch

import interp
from interp.core.names import DEFAULT_MODEL


def capturing(name, n):
    """Seconds, and the peak of resident memory over that of the idle model. The output streams to disk."""
    model, problems = interp.load_model(name, device="cpu"), interp.sample_problems(n)
    interp.capture(model, problems[:1])
    process, done, samples = psutil.Process(), threading.Event(), []

    def watch():
        while not done.wait(0.02):
            samples.append(process.memory_info().rss)

    idle, start = process.memory_info().rss, time.perf_counter()
    threading.Thread(target=watch).start()
    with tempfile.TemporaryDirectory() as cache:
        size = interp.capture(model, problems, cache=cache).values.nbytes
    done.set()
    seconds, working = time.perf_counter() - start, (max(samples) - idle) / 1e9
    return f"{n:,} sums: {seconds:.1f} s, {working:.2f} GB of working memory, {size / 1e9:.2f} GB of output"


def loading(name, dtype):
    model = interp.load_model(name, device="cpu", dtype=dtype)
    interp.capture(model, [str(n) for n in range(201)])
    weights = (
        sum({w.untyped_storage().data_ptr(): w.untyped_storage().nbytes() for w in model.parameters()}.values()) / 1e9
    )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    return f"Load {weights:.2f} GB of {dtype}, capture 0 to 200: peak {peak:.2f} GB, target {1.3 * weights + 1:.2f} GB"


def orderliness():
    vectors, start = torch.randn(5000, 4096).cumsum(0), time.perf_counter()
    interp.orderliness(vectors)
    return f"Orderliness of 5,000 items at d=4096: {time.perf_counter() - start:.1f} s"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--load", help="a bfloat16 checkpoint, such as one from random_checkpoint.py")
    options = parser.parse_args()
    jobs = [
        (capturing, options.model, 500),
        (capturing, options.model, 5000),
        (orderliness,),
        (loading, options.model, "float32"),
    ]
    if options.load:
        jobs.append((loading, options.load, "bfloat16"))
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for job in jobs:
            print(pool.submit(*job).result(), flush=True)
