"""How long users wait for each command, with torch's compiler starting from nothing."""

import argparse
import os
import subprocess
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from benchmarks.support.apart import apart
from benchmarks.support.model_runs import SIZES, seconds_of, train_ours
from benchmarks.support.random_run import flags_for
from benchmarks.support.report import report
from dalle_collab.checkpoint import write_checkpoint
from dalle_collab.config.run import RunSettings
from dalle_collab.launch.children import command_line
from dalle_collab.launch.local import LocalSwarm
from dalle_collab.model import Dalle

PATIENCE = 900
EVALUATED = {"demo": 512, "small": 64, "medium": 16, "odd": 64, "paper": 4}


def first_passes(size, folder):
    """Of the bare model, with the time that it takes to compile."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "compiled")
    cold, warm = (apart(train_ours, *SIZES[size], seconds=0) for _ in range(2))
    return {"first pass": cold["first_seconds"], "first pass, cached": warm["first_seconds"], "pass": warm["seconds"]}


def generating(size, folder):
    """With random weights, which cost the same."""
    settings, _ = SIZES[size]
    flags_for(settings, folder)
    assets = {"tokenizer": folder / "tokenizer", "codec": folder / "data" / "codec"}
    tensors = {"model": Dalle(settings).state_dict()}
    write_checkpoint(folder / "checkpoint", settings=RunSettings(model=settings), tensors=tensors, assets=assets)
    drawing = partial(run, "generate", folder / "checkpoint", "1 2 3", "--out", folder / "pictures")
    return {"generate, four pictures": seconds_of(drawing)}


def run(verb, *flags):
    subprocess.run([*command_line(f"dalle-collab {verb}"), *map(str, flags)], check=True, capture_output=True)


def whole_run(size, folder):
    (settings, batch), seconds = SIZES[size], {}
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "compiled")

    @contextmanager
    def timed(name):
        started = time.monotonic()
        yield
        seconds[name] = time.monotonic() - started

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
        flags = "--data", folder / "data", "--max_samples", EVALUATED[size], "--cache_dir", folder / "cache"
        run("evaluate", folder / "checkpoints", *flags)
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=EVALUATED, default="small")
    stages = {stage.__name__: stage for stage in (whole_run, first_passes, generating)}
    parser.add_argument("--of", choices=stages, default="whole_run")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        seconds = stages[options.of](options.size, Path(folder))
    report([{"until": name, "seconds": value} for name, value in seconds.items()], **seconds)


if __name__ == "__main__":
    main()
