"""Whether the figures for pictures show what they should, and what decoding with 8-bit weights does to them."""

import numpy as np
from PIL import Image, ImageFilter

from benchmarks.recipe import TOP_K, of_length
from benchmarks.support.judging import features, real
from benchmarks.support.report import report, require
from benchmarks.support.trials import WORKSHOP, Trial
from dalle_collab.evaluate import evaluation_of
from dalle_collab.evaluate.distance import kernel_distance
from dalle_collab.generate import draw
from dalle_collab.pretrained import Pretrained

SAMPLES, BLUR = 7680, 1.5


def distances():
    """From the demo's held-out pictures."""
    held_out, others = real("demo", WORKSHOP), real("demo", WORKSHOP, "train").pictures
    sets = {
        "real": others,
        "blurred": np.stack([Image.fromarray(one).filter(ImageFilter.GaussianBlur(BLUR)) for one in others]),
        "noise": np.random.default_rng(0).integers(256, size=others.shape, dtype=np.uint8),
    }
    checkpoint = Trial(WORKSHOP, "demo", 0, **of_length(SAMPLES)).pretrained().checkpoint
    for name, precision in {"drawn_exactly": "fp32", "drawn_in_8_bits": "auto"}.items():
        sets[name] = draw(Pretrained(checkpoint, precision=precision), held_out.captions, top_k=TOP_K)
    return {name: kernel_distance(features()(pictures), held_out.features) for name, pictures in sets.items()}


def is_flagged(data):
    trial = Trial(WORKSHOP, data, 0, **of_length(SAMPLES))
    splits = {"dataset": trial.inputs.held_out, "training": trial.inputs.train}
    return evaluation_of(trial.pretrained(), **splits, with_sheet=False).scores.is_memorising


def main():
    found, flagged = distances(), {data: is_flagged(data) for data in ("fifty", "clipart")}
    report([{"pictures": name, "distance": value} for name, value in found.items()], **found, flagged=flagged)
    require(
        the_distance_ranks_them=found["real"] < found["blurred"] < found["noise"],
        only_the_model_of_fifty_pictures_is_flagged=flagged == {"fifty": True, "clipart": False},
    )


if __name__ == "__main__":
    main()
