"""A whole `dalle-train` peer in a swarm against the bare model, at small size, each on one core."""

import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks.support.instrumented import InstrumentedSwarm
from benchmarks.support.processes import last_step, steps_of, until
from benchmarks.support.report import report
from dalle_collab.cli.main import parse
from dalle_collab.codec import PatchCodec
from dalle_collab.data import TRAIN
from dalle_collab.data.shards import to_table
from dalle_collab.model import Dalle
from dalle_collab.prepare.assemble import write_dataset

BATCH = 8
# An eighth of the preset's, as one of eight trainers would gather.
SAMPLES_A_STEP = 128
STEPS = 2


def bare_rate(settings):
    model = Dalle(settings).configure("cpu")
    text, image = torch.ones(BATCH, settings.text_seq_length).long(), torch.ones(BATCH, settings.grid_size**2).long()
    seconds = []
    for _ in range(8):
        started = time.perf_counter()
        model(text, image).backward()
        seconds.append(time.perf_counter() - started)
    return BATCH / statistics.mean(seconds[2:])


def peer_rate(settings, folder, cores):
    codes = np.random.default_rng(0).integers(settings.codebook_size, size=(2000, settings.grid_size**2))
    codec = PatchCodec({}, {"patches": np.zeros((settings.codebook_size, 1, 1, 3), np.uint8)}, settings.grid_size)
    write_dataset(
        folder / "data", {TRAIN: [to_table([[f"picture {n}"] for n in range(len(codes))], codes)]}, codec, 300
    )
    shared = ["--config", "small", "--data", folder / "data", "--tokenizer_path", "data"]
    shared += ["--target_batch_size", SAMPLES_A_STEP]
    with InstrumentedSwarm(folder, shared, forked=False, vocab_size=settings.vocab_size) as swarm:
        os.sched_setaffinity(0, cores[-1:])
        swarm.start_auxiliary()
        os.sched_setaffinity(0, cores[:1])
        trainer = swarm.start_trainer("trainer", "--per_device_train_batch_size", BATCH)
        os.sched_setaffinity(0, cores[-1:])
        until(lambda: last_step(trainer) > STEPS, swarm.peers, period=1)
        steps = steps_of(trainer)
    return sum(step["own_samples"] for step in steps[1:]) / (steps[-1]["time"] - steps[0]["time"])


def main():
    settings, cores = parse("dalle-train", ["--config", "small"]).shared.model, sorted(os.sched_getaffinity(0))
    torch.set_num_threads(1)
    os.sched_setaffinity(0, cores[:1])
    bare = bare_rate(settings)
    with tempfile.TemporaryDirectory() as folder:
        whole = peer_rate(settings, Path(folder), cores)
    rows = [{"what": "bare model", "samples a second": bare}, {"what": "dalle-train", "samples a second": whole}]
    report(rows, share=whole / bare)


if __name__ == "__main__":
    main()
