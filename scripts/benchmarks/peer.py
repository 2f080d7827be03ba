"""A whole `dalle-train` peer in a swarm beside the bare model, at `small` size, on one and the same core."""

import argparse
import os
import statistics

from benchmarks.support.apart import apart
from benchmarks.support.model_runs import SIZES, train_ours
from benchmarks.support.report import report
from benchmarks.support.whole_peer import whole_peer
from tests.support.processes import averaging_of

BARE_SECONDS = 15


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--optim", choices=["muon", "lamb"], default="muon")
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--batch", type=int, default=64, help="a step's samples; fewer suit a slow CPU")
    options = parser.parse_args()
    own_core, other_core = sorted(os.sched_getaffinity(0))[:2]
    # The bare model's work. The default batch is the preset's, shared among 8 trainers.
    shared = ["--skip_padding", False, "--text_loss_weight", 1 / 8, "--optim", options.optim]
    shared += ["--target_batch_size", options.batch, "--overlap", True]
    turn = averaging_of("small")["fragments"] if options.optim == "muon" else 1
    whole, batch = whole_peer("small", options.seconds, shared, cores=({other_core}, {own_core}), turn=turn)
    os.sched_setaffinity(0, {own_core})
    passes = [apart(train_ours, SIZES["small"][0], batch, seconds=BARE_SECONDS)["seconds"] for _ in range(2)]
    bare = batch / statistics.mean(passes)
    rows = [{"": "bare model", "samples/s": bare}, {"": "dalle-train, samples that counted", "samples/s": whole}]
    report(rows, share=whole / bare, batch=batch)


if __name__ == "__main__":
    main()
