"""A real `dalle-train` in a swarm with an auxiliary peer, on random data."""

import os
import tempfile
from pathlib import Path

from benchmarks.support.model_runs import SIZES
from benchmarks.support.random_run import flags_for
from tests.support.instrumented import InstrumentedSwarm
from tests.support.processes import steps_of, until

SKIPPED_STEPS = 1


def whole_peer(size, seconds, shared=(), own=(), cores=None, turn=1):
    """Its samples a second that counted, and its micro-batch. `cores` are the auxiliary peer's and its own.

    Steps are timed in whole turns. On a slow device all the fragments of a local step count in one burst.
    """
    with tempfile.TemporaryDirectory() as folder:
        shared = ["--config", size, "--evaluation_interval", "none", *flags_for(SIZES[size][0], Path(folder)), *shared]
        with InstrumentedSwarm(Path(folder), shared, forked=False) as swarm:
            usual = os.sched_getaffinity(0)
            auxiliary_cores, own_cores = cores or (usual, usual)
            os.sched_setaffinity(0, auxiliary_cores)
            swarm.start_auxiliary("--threads", min(4, len(auxiliary_cores)), "--save_checkpoint_step_interval", 10**6)
            os.sched_setaffinity(0, own_cores)  # which the trainer's threads and its libp2p daemon inherit
            flags = "--threads", min(8, len(own_cores)), "--backup_every_steps", 10**6, *own
            trainer = swarm.start_trainer("trainer", *flags)
            os.sched_setaffinity(0, auxiliary_cores)
            batch = int(trainer.wait_for(r"(\d+) samples at a time", 900)[1])

            def timed():
                steps = steps_of(trainer)[SKIPPED_STEPS:]
                steps = steps[: len(steps) - (len(steps) - 1) % turn]
                return steps if len(steps) > 2 and steps[-1]["time"] - steps[0]["time"] > seconds else None

            until(timed, swarm.peers, seconds=600 + seconds, period=0.5)
            steps = timed()
            os.sched_setaffinity(0, usual)
    return sum(step["own_samples"] for step in steps[1:]) / (steps[-1]["time"] - steps[0]["time"]), batch
