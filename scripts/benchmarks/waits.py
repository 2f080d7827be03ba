"""How long users wait for each command, with nothing compiled beforehand."""

import argparse
import os
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from benchmarks.support.apart import apart
from benchmarks.support.model_runs import SIZES, train_ours
from benchmarks.support.random_run import flags_for
from benchmarks.support.report import report
from dalle_collab.launch.children import command_line
from dalle_collab.launch.local import LocalSwarm

PATIENCE = 900
EVALUATED = {"demo": 512, "small": 64, "medium": 16, "odd": 64, "paper": 4}


def first_passes(size, folder):
    """Of the bare model, with the time that it takes to compile."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "compiled")
    cold, warm = (apart(train_ours, *SIZES[size], seconds=0) for _ in range(2))
    return {"first pass": cold["first_seconds"], "first pass, cached": warm["first_seconds"], "pass": warm["seconds"]}


def waits(size, folder):
    (settings, batch), seconds = SIZES[size], {}
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "compiled")

    @contextmanager
    def timed(name):
        started = time.monotonic()
        yield
        seconds[name] = time.monotonic() - started

    def run(verb, *flags):
        command = [*command_line(f"dalle-collab {verb}"), folder / "checkpoints", *flags]
        subprocess.run(list(map(str, command)), check=True, capture_output=True)

    shared = ["--config", "small" if size == "odd" else size, *flags_for(settings, folder), "--total_steps", 1]
    shared += ["--target_batch_size", batch, "--evaluation_interval", "none", "--cache_dir", folder / "cache"]
    threads = "--threads", len(os.sched_getaffinity(0))
    with LocalSwarm(folder, shared) as swarm:
        with timed("dalle-aux starts"):
            auxiliary = swarm.start_auxiliary(*threads)
        with timed("dalle-train reaches its first batch"):
            trainer = swarm.start_trainer("trainer", *threads, "--per_device_train_batch_size", batch)
            trainer.wait_for("Others can reach this peer", PATIENCE)
        with timed("its first step"):
            auxiliary.wait_for("step 1/", PATIENCE)
        with timed("a checkpoint is saved"):
            auxiliary.wait_for("Saved", PATIENCE)
        swarm.stop(trainer)
        with timed("a newcomer has downloaded the state"):
            newcomer = swarm.start_trainer("newcomer", *threads, "--per_device_train_batch_size", batch, "--seed", 1)
            newcomer.wait_for("Downloaded step 1", PATIENCE)
        swarm.stop(newcomer, auxiliary)
        with timed("dalle-aux resumes"):
            swarm.start_auxiliary(*threads)
    with timed("evaluate"):
        run("evaluate", "--data", folder / "data", "--max_samples", EVALUATED[size], "--cache_dir", folder / "cache")
    with timed("generate, four pictures"):
        run("generate", "1 2 3", "--out", folder / "pictures")
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=EVALUATED, default="small")
    parser.add_argument("--bare", action="store_true", help="time only the model's first passes")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        seconds = (first_passes if options.bare else waits)(options.size, Path(folder))
    report([{"until": name, "seconds": value} for name, value in seconds.items()], **seconds)


if __name__ == "__main__":
    main()
