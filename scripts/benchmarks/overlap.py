"""The share of a trainer's time that goes into samples that are applied, with paper-size gradients on home uplinks.

The baseline needs about 6 GB of memory for each trainer.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from benchmarks.support.report import report
from tests.support.network import Network
from tests.support.processes import Fleet, averaging_of, shapes_of, steps_of

UPLINK_MEGABITS = 20
STEP_SECONDS = 90
BATCH = 8


def measure(module, steps, trainers):
    run = averaging_of("paper") | {"overlap": True}
    seconds_a_sample = STEP_SECONDS * trainers / run["target_batch_size"]
    options = {"shapes": shapes_of("paper"), "batch": BATCH, "seconds": BATCH * seconds_a_sample, "run": run}
    with tempfile.TemporaryDirectory() as folder, Network() as network, Fleet(Path(folder), network) as fleet:
        for _ in range(trainers):
            fleet.add(module, **options)
        for peer in fleet.peers:  # joining is not what is measured, so the links narrow only afterwards
            peer.wait_for("address", 900)
        for host in fleet.hosts.values():
            host.limit_uplink(UPLINK_MEGABITS)
        # The first step includes starting up.
        fleet.until(lambda: all(len(steps_of(peer)) >= 1 + steps for peer in fleet.peers), period=1)
        logs = [steps_of(peer)[: 1 + steps] for peer in fleet.peers]
        failed = sum(peer.output().count(" failed") + peer.output().count("Error") for peer in fleet.peers)
    # A step's samples are those computed between the starts of two rounds. Without overlap, their ends do as well.
    starts = [[step["time"] - step.get("round_seconds", 0) for step in log] for log in logs]
    seconds = [times[-1] - times[0] for times in starts]
    useful = [
        sum(step["own_samples"] for step in log[1:] if step.get("age", 0) <= 1) * seconds_a_sample for log in logs
    ]
    return {
        "utilization": sum(useful) / sum(seconds),
        "seconds a step": statistics.mean(seconds) / steps,
        "seconds a round": statistics.mean(step.get("round_seconds", float("nan")) for log in logs for step in log[1:]),
        "errors logged": failed,
    }


def report_staleness(steps):
    """The loss after the same time with and without overlap, each at its best learning rate, over whole runs."""
    from benchmarks.support.simulation import Links, with_gradients

    rows, computing = [], 2  # a step of 256 samples takes four cards this long
    for round_share in (0.25, 0.5, 1):
        row = {"round, over computing": round_share}
        for name, overlap in {"overlap": True, "none": False}.items():
            count = steps if overlap else round(steps / (1 + round_share))
            run = {"total_steps": count, "warmup_steps": count // 10, "overlap": overlap}
            links = Links(round_share * computing)
            row[name] = min(with_gradients(0, links, learning_rate=rate, **run) for rate in (0.01, 0.02, 0.04))
        rows.append(row)
    report(rows, losses=rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, help="3, or for staleness 240")
    parser.add_argument("--trainers", type=int, default=4)
    parser.add_argument("--only", choices=["ours", "baseline", "staleness"])
    options = parser.parse_args()
    if options.only == "staleness":
        return report_staleness(options.steps or 240)
    modules = {"ours": "synthetic", "baseline": "stock"}
    results = {
        name: measure(module, options.steps or 3, options.trainers)
        for name, module in modules.items()
        if options.only in (None, name)
    }
    keys = {"ours": "utilization", "baseline": "baseline_utilization"}
    rows = [{"system": name, **result} for name, result in results.items()]
    return report(rows, **{keys[name]: result["utilization"] for name, result in results.items()})


if __name__ == "__main__":
    main()
