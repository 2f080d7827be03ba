"""Parity, memory, both update rules, speed and generation on a GPU. Without one, the same runs at `demo` size.

Each stage has a process of its own, so one that fails hides no other.
"""

import argparse
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch

from benchmarks.support import model_runs as runs
from benchmarks.support.apart import apart
from benchmarks.support.random_run import flags_for
from benchmarks.support.report import report
from benchmarks.support.trials import Trial
from benchmarks.support.whole_peer import whole_peer
from dalle_collab.cli.main import parse
from dalle_collab.device import name_of, resolve_device
from dalle_collab.device.memory import CONTEXT_BYTES
from dalle_collab.interchange import export_model
from dalle_collab.model import Dalle, layers
from dalle_collab.model.compiler import Compiled
from dalle_collab.model.decoding.decoder import Decoder
from tests.support import dalle_pytorch

SMALL_CARD_GB = 4.0
TIMED_SECONDS, PEER_SECONDS = 2, 15
LIMITS = {
    "logits_error": 1e-4,
    "cached_logits_error": 1e-4,
    "gradient_error": 0.03,
    "fp16_gradient_error": 0.03,
    "fallbacks": 0,
    "gigabytes": SMALL_CARD_GB,
    "local_steps_gigabytes": SMALL_CARD_GB,
    "lamb_loss": 2.5,  # of the demo's 6.9 at the start
    "muon_loss": 2.5,
}


def model_with_live_layers(settings):
    """Deep layers start with scales too small for an error in them to show."""
    torch.manual_seed(0)
    model = Dalle(settings)
    for name, parameter in model.named_parameters():
        if name.endswith("scale"):
            parameter.data.uniform_(0.08, 0.12)
    return model


@torch.no_grad()
def parity(size, device):
    """The largest difference of fp32 logits from dalle-pytorch's, in the full pass and in cached decoding."""
    settings = runs.SIZES[size][0].model_copy(update={"depth": 4, "conv_window": "corner"})
    model = model_with_live_layers(settings).configure("cpu", "fp32", compiled=False)
    oracle = dalle_pytorch.build(export_model(settings, model.state_dict()), settings).to(device)
    text, image = runs.random_batch(settings, 2, device)
    expected = oracle(text, image)[:, settings.text_seq_length :, settings.text_ids :]
    decoder = Decoder(model.to(device), text)
    cached = [decoder.logits.clone()]
    for codes in image.T[:-1]:
        decoder.advance(codes)
        cached.append(decoder.logits.clone())
    found = {"logits_error": model.logits(text, image)[1], "cached_logits_error": torch.stack(cached, dim=1)}
    return {name: float((logits - expected).abs().max()) for name, logits in found.items()}


def precision(size, device):
    """The error of compiled 16-bit gradients with and without recomputing, and that of uncompiled fp16."""
    settings = runs.SIZES[size][0]
    model, inputs = model_with_live_layers(settings), runs.random_batch(settings, 1, device)

    def gradient(*configuration):
        model.configure(device, *configuration).zero_grad()
        (model(*inputs) * 1024).backward()
        return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])

    def error(*configuration):
        return float((gradient(*configuration) - exact).norm() / exact.norm())

    exact = gradient("fp32", 0, False)
    return {
        "gradient_error": max(error("auto", kept, True) for kept in (0, None)),
        "fp16_gradient_error": error("fp16", 0, False),
        "fallbacks": sum(not Compiled(branch).compiled for branch in (layers.attention, layers.feed_forward)),
    }


def memory(size, device):
    """The peak of a lone run with each update rule, in fp16 and uncompiled, as on an old card of 4 GB."""
    torch.compiler.set_stance("force_eager")
    figures = {}
    for name, preset in {"gigabytes": size, "local_steps_gigabytes": "small" if size == "paper" else size}.items():
        with tempfile.TemporaryDirectory() as folder:
            flags = ["--config", preset, *flags_for(runs.SIZES[preset][0], Path(folder)), "--output_dir", folder]
            flags += ["--device", device, "--precision", "fp16", "--max_gpu_memory_gb", SMALL_CARD_GB]
            flags += ["--total_steps", 2, "--target_batch_size", 2 if preset == "paper" else 64]
            parse("dalle-train", [*map(str, flags), "--evaluation_interval", "none"]).run()
        figures[name] = runs.peak_gigabytes(device) + CONTEXT_BYTES / 1e9 * (device != "cpu")
        if device != "cpu":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
    return figures


def learning(_, device):
    """Held-out loss after short lone runs on the demo's pictures."""
    shape = {"depth": 4, "dim": 128, "heads": 4, "dim_head": 32, "text_seq_length": 8, "target_batch_size": 64}
    shape |= {"total_steps": 100, "warmup_steps": 10, "learning_rate": 0.03}
    with tempfile.TemporaryDirectory() as folder:
        trials = {optim: Trial(Path(folder), "demo", 0, device, optim=optim, **shape) for optim in ("lamb", "muon")}
        return {f"{optim}_loss": trial.figures()["image_loss"] for optim, trial in trials.items()}


def training(size, device):
    """A whole peer that averages gradients, beside dalle-pytorch's bare passes."""
    shared = ["--target_batch_size", 256, "--optim", "lamb", "--overlap", True]  # or rounds this frequent would count
    ours, batch = whole_peer(size, PEER_SECONDS, shared, ["--device", device])
    baseline = apart(baseline_rate, size, device, [4, 8, 16, 32])
    return {
        "samples_per_second": ours,
        "micro_batch": batch,
        "baseline_per_second": baseline,
        "speedup": ours / baseline,
    }


def local_steps(size, device):
    """A whole peer at `small` size with that preset's recipe, beside dalle-pytorch's bare passes at the same shape."""
    size = "small" if size == "paper" else size
    ours, _ = whole_peer(size, PEER_SECONDS, own=["--device", device])
    return {"small_per_second": ours, "small_speedup": ours / apart(baseline_rate, size, device, [32, 64, 128])}


def generation(size, device):
    settings = runs.SIZES[size][0]
    plain, guided = (runs.generate_ours(settings, 1, 256, device, scale)["seconds"] for scale in (1.0, 3.0))
    baseline = runs.generate_baseline(settings, 1, 16, device)["seconds"]
    return {
        "tokens_per_second": 1 / plain,
        "guided_over_unguided": guided / plain,
        "generate_speedup": baseline / plain,
    }


def baseline_rate(size, device, batches):
    """Samples a second at the best of the batch sizes that fit."""
    rates = []
    for batch in batches:
        try:
            rates.append(batch / runs.train_baseline(runs.SIZES[size][0], batch, device, TIMED_SECONDS)["seconds"])
        except torch.OutOfMemoryError:
            break
    return max(rates)


STAGES = {stage.__name__: stage for stage in (parity, precision, memory, learning, training, local_steps, generation)}


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=["paper", "small", "demo"], default="paper" if device == "cuda" else "demo")
    parser.add_argument("--only", nargs="+", choices=STAGES, default=STAGES)
    options = parser.parse_args()
    figures, failed, started = {}, [], time.monotonic()
    for name in options.only:
        try:
            figures |= (found := apart(STAGES[name], options.size, device))
            print(f"{name}, done at {time.monotonic() - started:.0f} s: {found}", file=sys.stderr)
        except Exception:
            traceback.print_exc()
            failed.append(name)
    failed += [name for name, value in figures.items() if not value <= LIMITS.get(name, value)]
    figures |= {"seconds": time.monotonic() - started}
    rows = [{"": name, "measured": value, "limit": LIMITS.get(name, "")} for name, value in figures.items()]
    report(rows, device=name_of(resolve_device(device)), size=options.size, failed=failed, **figures)
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
