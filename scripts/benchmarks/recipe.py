"""The CPU time that the `demo` preset's recipe needs to do as well as 0.1.0's, at that one's best learning rate.

Each length is a whole run. Finished runs are kept, so the command can be stopped and run again.
"""

import argparse
import statistics

import numpy as np

from benchmarks.support.apart import pool
from benchmarks.support.judging import judged, real
from benchmarks.support.report import report
from benchmarks.support.trials import WORKSHOP, Trial
from dalle_collab.config import sources
from dalle_collab.config.run import RunSettings
from tests.support.presets import GRADIENTS

NEW = sources.from_file("demo", sources.leaf_fields(RunSettings))
OLD = sources.from_file(GRADIENTS, sources.leaf_fields(RunSettings))
OLD_SAMPLES, OLD_RATES, TOP_K = 120 * 256, (0.02, 0.04), 32
SHARES = (1 / 8, 1 / 4, 1 / 2)
UNDONE = {
    "Muon": {"optim": "lamb", "learning_rate": 0.02, "target_batch_size": 64},
    "the cool-down": {"cooldown": None},
    "dropping captions": {"caption_dropout": 0},
    "no text loss": {"text_loss_weight": 1 / 8},
    "computing on padding": {"skip_padding": True},
}


def measure(data, seed, settings, is_judged, guidance):
    trial = Trial(WORKSHOP, data, seed, **settings)
    guidance = guidance or trial.run.model.default_guidance
    return trial.figures() | ({"guidance": guidance} | judged(trial, guidance, TOP_K) if is_judged else {})


def of_length(samples):
    return NEW | {"total_samples": round(samples), "warmup_samples": min(NEW["warmup_samples"], round(samples / 8))}


def mean_of(futures):
    results = [future.result() for future in futures]
    return {name: statistics.mean(result[name] for result in results) for name in results[0]}


def seconds_to(target, figure, runs):
    """Linear in log time between two runs. The shortest run's if that is past the target, and none if none is."""
    sign = 1 if figure == "match" else -1
    values = np.maximum.accumulate([sign * run[figure] for run in runs])
    seconds = np.log([run["seconds"] for run in runs])
    return float(np.exp(np.interp(sign * target, values, seconds, right=np.inf)))


def compare(start, data, seeds):
    tried = {rate: start(data, OLD | {"learning_rate": rate}, [0]) for rate in OLD_RATES}
    rate = min(tried, key=lambda rate: mean_of(tried[rate])["image_loss"])
    old = start(data, OLD | {"learning_rate": rate}, seeds, True)
    new = [start(data, of_length(share * OLD_SAMPLES), seeds, share < 1 / 2) for share in SHARES]
    old, new = mean_of(old), list(map(mean_of, new))
    less_guided = [mean_of(start(data, of_length(OLD_SAMPLES / 4), seeds, True, scale)) for scale in (1.5, 1.0)]
    rows = [{"recipe": f"0.1.0, at {rate}"} | old]
    rows += [{"recipe": "new", **dict.fromkeys(old, ""), **run} for run in new + less_guided]
    return [{"data": data} | row for row in rows], {
        "loss_speedup": old["seconds"] / seconds_to(old["image_loss"], "image_loss", new),
        "match_speedup": old["seconds"] / seconds_to(old["match"], "match", new[:-1]),
        "distance_ratio": new[1]["distance"] / old["distance"],
        "unguided_distance_ratio": less_guided[-1]["distance"] / old["distance"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", nargs="+", choices=["demo", "clipart"], default=["demo", "clipart"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--processes", type=int)
    parser.add_argument("--changes", action="store_true", help="instead, undo each change in turn, on the first data")
    options = parser.parse_args()
    with pool(options.processes) as executor:

        def start(data, settings, seeds, is_judged=False, guidance=None):
            real(data, WORKSHOP)  # once, before the processes need it
            return [executor.submit(measure, data, seed, settings, is_judged, guidance) for seed in seeds]

        if options.changes:
            whole, changes = of_length(OLD_SAMPLES / 4), {"nothing": {}} | UNDONE
            runs = {name: start(options.data[0], whole | undone, [0]) for name, undone in changes.items()}
            rows = [{"undone": name} | mean_of(run) for name, run in runs.items()]
            return report(rows, changes=rows)
        results = {data: compare(start, data, range(options.seeds)) for data in options.data}
    figures = {data: result[1] for data, result in results.items()}
    worst = {name: min(one[name] for one in figures.values()) for name in ("loss_speedup", "match_speedup")}
    return report([row for rows, _ in results.values() for row in rows], **worst, **figures)


if __name__ == "__main__":
    main()
