"""Held-out loss with three faulty trainers of eight, against what the five healthy ones reach alone."""

import argparse
import sys
import tempfile
from itertools import product
from pathlib import Path

from benchmarks.support.report import report, require
from benchmarks.support.trials import WORKSHOP, held_out_loss, inputs_of
from dalle_collab.pretrained import Pretrained
from tests.support.faults import KINDS
from tests.support.instrumented import RULES, InstrumentedSwarm
from tests.support.presets import GRADIENTS
from tests.support.processes import until

HEALTHY, FAULTY = 5, 3
RUINED_RATIO = 1.1
MODEL = ["--config", GRADIENTS, "--depth", 2, "--dim", 48, "--heads", 2, "--dim_head", 24]
# In samples, so that the healthy trainers do the same work however long the rounds take.
SAMPLES = 10_240
LENGTH = ["--total_samples", SAMPLES, "--warmup_samples", 1024, "--total_steps", 10**5, "--warmup_steps", 0]


def loss_with(fault, aggregation, rule, others=FAULTY):
    shared = [*MODEL, *LENGTH, *RULES[rule], "--aggregation", aggregation, "--evaluation_interval", "none"]
    shared += ["--heartbeat_period", 1]  # as `small` has it
    with tempfile.TemporaryDirectory() as folder, InstrumentedSwarm(Path(folder), shared, pace=0.25) as swarm:
        auxiliary = swarm.start_auxiliary()
        faults = [None] * HEALTHY + [fault] * others
        for number, own_fault in enumerate(faults):
            (swarm.folder / "peers" / str(number)).mkdir()
            (swarm.folder / "peers" / str(number) / "pause").touch()  # so that all of them start at step 0
            swarm.start_trainer(str(number), "--per_device_train_batch_size", 8, fault=own_fault)
        for trainer in swarm.peers[1:]:
            trainer.wait_for("Paused")
        for trainer in swarm.peers[1:]:
            (trainer.folder / "pause").unlink()
        until(lambda: swarm.peers[1].process.poll() is not None or "halted" in auxiliary.output(), [])
        swarm.stop(auxiliary)
        if swarm.peers[1].process.poll() != 0:
            return float("inf")
        last = Pretrained(swarm.folder / "checkpoints")
        require(the_runs_end_was_saved=last.checkpoint.samples >= SAMPLES)
        return held_out_loss(last.model, inputs_of("demo", WORKSHOP))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rule", choices=RULES, default="local_steps")
    parser.add_argument("--aggregations", nargs="+", choices=["robust", "mean"], default=["robust", "mean"])
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    options = parser.parse_args()
    alone = loss_with(None, "robust", options.rule, others=0)
    references = dict.fromkeys(options.kinds, alone)
    if options.rule == "local_steps" and "inflated" in references:  # their real steps count, so eight share the run
        references["inflated"] = loss_with(None, "robust", options.rule)
    require(honest_runs_finish=max(references.values()) < float("inf"))
    rows = [{"fault": kind} for kind in options.kinds]
    for how, row in product(options.aggregations, rows):
        row[how] = loss_with(row["fault"], how, options.rule) / references[row["fault"]]
        print(row, file=sys.stderr)
    worst = max(row.get("robust", 0) for row in rows)
    report(rows, worst_loss_ratio=worst, healthy_loss=alone)
    require(faulty_peers_are_harmless=worst < RUINED_RATIO)


if __name__ == "__main__":
    main()
