"""Twelve peers together, then peers that come and go: are the survivors identical, and how much data is repeated?"""

import argparse
import itertools
import random
import tempfile
import time
from pathlib import Path

from benchmarks.support.report import report, require
from dalle_collab.config.peer import default_cache_dir
from dalle_collab.data import Dataset
from dalle_collab.prepare import demo_dataset
from dalle_collab.util import spans
from tests.support.instrumented import RULES, TINY, InstrumentedSwarm
from tests.support.processes import last_step, state_of, steps_of, until

TRAINERS = 12
STEPS_TOGETHER = 50
STEPS_OF_CHURN = 200
STEPS_BETWEEN_DEPARTURES = 8


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rule", choices=RULES, default="local_steps")
    rule = parser.parse_args().rule
    size = Dataset.open(demo_dataset(default_cache_dir()), default_cache_dir()).size
    shared = [*TINY, *RULES[rule], "--target_batch_size", 72 if rule == "gradients" else 4 * 72, "--overlap", True]
    shared += ["--total_steps", 10**5, "--heartbeat_period", 1, "--matchmaking_time", 5, "--allreduce_timeout", 10]
    chance, names = random.Random(0), (f"trainer-{number}" for number in itertools.count())
    with tempfile.TemporaryDirectory() as folder, InstrumentedSwarm(Path(folder), shared, pace=0.5) as swarm:

        def newcomer():
            return swarm.start_trainer(next(names), "--per_device_train_batch_size", 4)

        def steps_together():
            return sum(step["trainers"] == TRAINERS for step in steps_of(auxiliary))

        def readings():
            """With local steps a row is in each fragment's round, so one fragment's are enough."""
            return [
                tuple(map(tuple, step["spans"])) for step in steps_of(auxiliary)[:: 1 if rule == "gradients" else 4]
            ]

        auxiliary = swarm.start_auxiliary()
        trainers = [newcomer() for _ in range(TRAINERS)]
        until(lambda: steps_together() >= STEPS_TOGETHER, swarm.peers, period=1)
        together, first = steps_together(), last_step(auxiliary)
        for step in itertools.count(first, STEPS_BETWEEN_DEPARTURES):
            if step >= first + STEPS_OF_CHURN and sum(map(spans.count, readings())) >= size:
                break
            leaver = trainers.pop(chance.randrange(len(trainers)))
            chance.choice([leaver.process.kill, leaver.process.terminate])()
            trainers.append(newcomer())
            until(lambda step=step: last_step(auxiliary) >= step + STEPS_BETWEEN_DEPARTURES, [auxiliary, *trainers])
        identical = end_identical(swarm, auxiliary, trainers)
        steps, read = last_step(auxiliary), readings()
    applied = list(itertools.accumulate(map(spans.count, read)))
    first_pass = read[: 1 + sum(total < size for total in applied)]  # with the round in which it ends
    seen, samples = spans.union(*first_pass), applied[len(first_pass) - 1]
    figures = {
        "steps_with_twelve": together,
        "steps": steps,
        "departures": (step - first) // STEPS_BETWEEN_DEPARTURES,
        "identical": identical,
        "passes": applied[-1] / size,
        "first_pass_seen": spans.count(spans.difference(seen, [(size, 2**53)])) / size,
        "first_pass_repeated": 1 - spans.count(seen) / samples,
    }
    report([{"figure": name, "value": value} for name, value in figures.items()], **figures)
    require(replicas_are_identical=identical)


def end_identical(swarm, auxiliary, trainers):
    """Pause the trainers, let all of them settle, and compare the checkpoints that they write as they stop."""
    peers = [auxiliary, *trainers]
    until(lambda: all(last_step(peer) for peer in peers), peers)
    for trainer in trainers:
        (trainer.folder / "pause").touch()
    for trainer in trainers:
        trainer.wait_for("Paused")
    time.sleep(15)
    for peer in reversed(peers):
        swarm.stop(peer)
    return len({state_of(auxiliary, swarm.folder / "checkpoints"), *map(state_of, trainers)}) == 1


if __name__ == "__main__":
    main()
