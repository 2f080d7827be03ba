"""Forward and backward on one core, in CPU time, beside dalle-pytorch 1.6.6 in the same precision."""

import argparse
import os
import time

import torch

from benchmarks.support.apart import apart
from benchmarks.support.model_runs import SIZES, seconds_of, train_baseline, train_ours
from benchmarks.support.report import report
from dalle_collab.device import DTYPES, resolve_precision, reuse_freed_memory


def best_rate(dtype):
    """Multiplications a second, in one large product."""
    x, weight = torch.randn(2048, 1024).to(dtype), torch.randn(4096, 1024).to(dtype)
    return len(x) * weight.numel() / min(seconds_of(lambda: x @ weight.T, time.process_time) for _ in range(10))


def floor_seconds(settings, batch, rate):
    """The time of the linear maps alone: with kept activations, and without."""
    layers, head = (settings.positions - 1) * settings.weights_a_position, settings.dim * settings.logits_a_sample
    return [batch * (passes * layers + 3 * head) / rate for passes in (3, 4)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="paper")
    parser.add_argument("--seconds", type=float, default=5, help="how long to go on starting passes, for each row")
    parser.add_argument("--reversible", action="store_true", help="keep no activations, as the baseline does")
    options = parser.parse_args()
    settings, batch = SIZES[options.size]
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    reuse_freed_memory()
    precision = resolve_precision("auto", torch.device("cpu"))
    task = {"settings": settings, "batch": batch, "seconds": options.seconds, "clock": time.process_time}
    rate_before = best_rate(DTYPES[precision])
    ours = apart(train_ours, **task, kept_layers=0 if options.reversible else None)
    floor = floor_seconds(settings, batch, max(rate_before, best_rate(DTYPES[precision])))[options.reversible]
    baseline = apart(train_baseline, **task)
    runs = {"dalle-pytorch, fully reversible": baseline, f"ours, {ours['kept']} layers kept": ours}
    report(
        [{precision: name, "seconds": run["seconds"], "GB": run["gigabytes"]} for name, run in runs.items()],
        size=options.size,
        batch=batch,
        seconds=ours["seconds"],
        speedup=baseline["seconds"] / ours["seconds"],
        over_floor=ours["seconds"] / floor,
        memory_ratio=ours["gigabytes"] / baseline["gigabytes"],
    )


if __name__ == "__main__":
    main()
