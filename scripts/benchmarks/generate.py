"""Image tokens a second on the CPU, beside dalle-pytorch 1.6.6 with its cache."""

import argparse

import numpy as np
import torch

from benchmarks.support.apart import apart
from benchmarks.support.model_runs import SIZES, generate_baseline, generate_ours, seconds_of
from benchmarks.support.report import report


def read_bandwidth():
    """Bytes a second, over far more memory than any cache holds, and in pages like those of our weights."""
    memory = torch.from_numpy(np.ones(2**28, np.float32))
    return memory.nbytes / min(seconds_of(memory.sum) for _ in range(5))


def bytes_a_token(settings, prompts):
    """The weights are read in 8 bits, and each prompt's keys and values in 16."""
    text_cache = 2 * settings.depth * settings.text_positions * settings.heads * settings.dim_head
    weights = settings.weights_a_position + settings.dim * settings.codebook_size
    return weights + 2 * prompts * text_cache


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="paper")
    parser.add_argument("--cells", type=int, default=64, help="cells to time; ours all cost the same")
    parser.add_argument("--baseline_cells", type=int, default=8, help="its first cells, which are its fastest")
    parser.add_argument("--batches", type=int, nargs="*", default=[16], help="batch sizes besides 1")
    parser.add_argument("--precision", default="auto", help="fp32 is like for like with the baseline")
    options = parser.parse_args()
    settings, _ = SIZES[options.size]
    rows, figures = [], {}
    for batch in (1, *options.batches):
        ours = apart(generate_ours, settings, batch, options.cells, precision=options.precision)
        baseline = apart(generate_baseline, settings, batch, options.baseline_cells)
        for name, run in (("dalle-pytorch, fp32", baseline), (f"ours, {options.precision}", ours)):
            speedup = baseline["seconds"] / run["seconds"]
            timing = {"cells timed": run["cells"], "start, s": run["start_seconds"]}
            rows.append({"": name, "batch": batch, "tokens/s": batch / run["seconds"], "speedup": speedup, **timing})
        figures["tokens_a_second" if batch == 1 else f"tokens_a_second_batch_{batch}"] = batch / ours["seconds"]
        figures["speedup" if batch == 1 else f"speedup_batch_{batch}"] = speedup
        if batch == 1 and options.precision != "fp32":
            guided = apart(generate_ours, settings, batch, options.cells, guidance=3.0)
            figures["guided_over_unguided"] = guided["seconds"] / ours["seconds"]
            bandwidth = read_bandwidth()
            figures["bandwidth_gb_s"] = bandwidth / 1e9
            figures["bandwidth_share"] = bytes_a_token(settings, 1) / bandwidth / ours["seconds"]
            figures["guided_share"] = bytes_a_token(settings, 2) / bandwidth / guided["seconds"]
    report(rows, size=options.size, **figures)


if __name__ == "__main__":
    main()
