"""Timed runs of our model and of dalle-pytorch's. Each has a process of its own, so its peak memory is its own."""

import contextlib
import resource
import statistics
import time
from itertools import pairwise

import torch
from torch.utils._pytree import tree_map_only

from dalle_collab.config.model import ModelSettings
from dalle_collab.device import DTYPES, resolve_precision, reuse_freed_memory
from dalle_collab.interchange import export_model
from dalle_collab.model import Dalle
from tests.support import dalle_pytorch

# Each shape, with the batch that it trains at on a CPU. Nothing was tuned to `odd`.
SIZES = {
    "paper": (ModelSettings(), 1),
    "small": (ModelSettings(depth=16, dim=512, heads=8, text_seq_length=64, grid_size=16), 4),
    "medium": (
        ModelSettings(
            depth=18,
            text_seq_length=64,
            grid_size=16,
            attention_ids=tuple(range(17)),
            feed_forward_ids=tuple(range(17)),
        ),
        2,
    ),
    "demo": (
        ModelSettings(
            depth=4, dim=128, heads=4, dim_head=32, text_seq_length=8, vocab_size=300, grid_size=7, codebook_size=1024
        ),
        32,
    ),
    "odd": (
        ModelSettings(
            depth=9, dim=600, heads=7, dim_head=80, text_seq_length=77, vocab_size=5003, grid_size=20, codebook_size=777
        ),
        3,
    ),
}


def now():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds_of(work, clock=now):
    start = clock()
    work()
    return clock() - start


def random_batch(settings, size, device):
    random = torch.Generator().manual_seed(0)
    text = torch.randint(settings.vocab_size, (size, settings.text_seq_length), generator=random)
    image = torch.randint(settings.codebook_size, (size, settings.image_positions), generator=random)
    return text.to(device), image.to(device)


def baseline_model(settings, device, **options):
    """dalle-pytorch 1.6.6 in this shape. Its conv_like window is the corner one, which costs the same."""
    settings = settings.model_copy(update={"conv_window": "corner"})
    with torch.device("meta"):
        exported = export_model(settings, Dalle(settings).state_dict(), "1.6.6")
    return dalle_pytorch.build(exported | {"weights": None}, settings, **options).to(device)


def autocast(device):
    """To the precision that our model chooses there."""
    dtype = DTYPES[resolve_precision("auto", torch.device(device))]
    return torch.autocast(device, dtype, enabled=dtype != torch.float32)


def peak_gigabytes(device):
    if device == "cuda":
        return torch.cuda.max_memory_reserved() / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def _time_training(model, step, device, seconds, clock):
    """The median of as many passes as start within `seconds`."""
    times = []
    while not times or sum(times) < seconds:
        model.zero_grad()
        times.append(seconds_of(step, clock))
    return {"seconds": statistics.median(times), "gigabytes": peak_gigabytes(device)}


def train_ours(settings, batch, device="cpu", seconds=15, clock=now, **configuration):
    model, inputs = Dalle(settings).configure(device, **configuration), random_batch(settings, batch, device)

    def step():
        model(*inputs).backward()

    details = {"first_seconds": seconds_of(step, clock), "kept": model.layers_kept(batch), "precision": model.precision}
    return _time_training(model, step, device, seconds, clock) | details


def train_baseline(settings, batch, device="cpu", seconds=5, clock=now):
    """In our precision, and with our tuning of malloc."""
    inputs = random_batch(settings, batch, device)
    reuse_freed_memory()

    def step(model):
        with autocast(device):  # its backward pass recomputes each layer, and does not restore autocast itself
            model(*inputs, return_loss=True).backward()

    step(baseline_model(settings.model_copy(update={"depth": 2}), device))  # warms up, at a fraction
    model = baseline_model(settings, device)
    return _time_training(model, lambda: step(model), device, seconds, clock)


class _Enough(Exception):
    pass


def _time_cells(generate, cells):
    """`generate(on_cell)` is stopped after `cells` timed cells. The two before them read the prompt and warm up."""
    stamps = [now()]

    def on_cell():
        stamps.append(now())
        if len(stamps) > cells + 2:
            raise _Enough

    with contextlib.suppress(_Enough):
        generate(on_cell)
    times = [after - before for before, after in pairwise(stamps)]
    return {"seconds": statistics.mean(times[2:]), "start_seconds": sum(times[:2]), "cells": len(times) - 2}


def generate_ours(settings, batch, cells, device="cpu", guidance=1.0, precision="auto"):
    model = Dalle(settings.model_copy(update={"caption_dropout": 0.1})).configure(device, precision)
    text = random_batch(settings, 1, device)[0].expand(batch, -1)
    timing = _time_cells(lambda on_cell: model.generate(text, guidance=guidance, on_cell=on_cell), cells)
    return timing | {"precision": model.precision}


@torch.no_grad()
def generate_baseline(settings, batch, cells, device="cpu"):
    """With its cache, and with the option that lets axial attention use that. It is fastest on the first cells.

    The loop is ours, because its `generate_images(use_cache=True)` drops the cache unless guidance is on.
    """
    model = baseline_model(settings, device, optimize_for_inference=True).eval()
    text = random_batch(settings, 1, device)[0]

    def generate(on_cell):
        cache = {}
        logits = model(text, cache=cache)[:, -1:].repeat(batch, 1, 1)  # reading the prompt once shortens the wait
        cache = tree_map_only(torch.Tensor, lambda x: x.repeat_interleave(batch, dim=0), cache)
        image = text.new_empty(batch, 0)
        for _ in range(settings.image_positions - 1):
            on_cell()
            image = torch.cat([image, logits[:, 0, settings.text_ids :].softmax(-1).multinomial(1)], dim=1)
            logits = model(text.expand(batch, -1), image, cache=cache)
            assert logits.shape[1] == 1, "the cache was not used"

    return _time_cells(generate, cells)
