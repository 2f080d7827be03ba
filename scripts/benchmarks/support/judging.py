"""A trial's pictures: how many match their prompts, and how far they are from held-out ones."""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.support.trials import first_rows, inputs_of, kept
from dalle_collab.codec import load_codec
from dalle_collab.config.peer import FEATURE_MODEL
from dalle_collab.evaluate.distance import Features, kernel_distance
from dalle_collab.generate import draw
from dalle_collab.util.errors import UserError
from tests.support.judge import prompt_match

PICTURES, JUDGES_PICTURES = 400, 1500


class Real(NamedTuple):
    captions: list[str]
    pictures: np.ndarray
    features: torch.Tensor


@cache
def features():
    try:
        return Features(FEATURE_MODEL)
    except UserError as error:
        raise SystemExit(f"{error}\nA benchmark has no network, so first run: hf download {FEATURE_MODEL}") from None


@cache
def real(data, folder, split="held_out", count=PICTURES):
    inputs, path = inputs_of(data, folder), folder / f"{data}-{split}-{count}-features.npy"
    captions, codes = first_rows(getattr(inputs, split), count)
    pictures = load_codec(inputs.assets["codec"]).decode(codes)
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        np.save(path, features()(pictures))
    return Real(captions, pictures, torch.from_numpy(np.load(path)))


def judged(trial, guidance=1.0, top_k=0):
    """One picture of each of the held-out captions."""

    def measure():
        held_out = real(trial.data, trial.folder)
        pictures = draw(trial.pretrained(), held_out.captions, seed=trial.seed, guidance=guidance, top_k=top_k)
        drawn = Real(held_out.captions, pictures, features()(pictures))
        return {
            "match": match(drawn, trial.data, trial.folder),
            "distance": kernel_distance(drawn.features, held_out.features),
        }

    return kept(trial.folder, f"{trial.key} judged {guidance:g} {top_k}", measure)


def match(drawn, data, folder):
    """For the demo, garment and colour. For the clip art, the top folder, which is a caption's first word."""
    if data == "demo":
        return prompt_match(drawn.pictures, drawn.captions)
    return float(_folder_classifier(folder).score(drawn.features.numpy(), _folders(drawn.captions)))


@cache
def _folder_classifier(folder):
    seen = real("clipart", folder, "train", JUDGES_PICTURES)
    classifier = make_pipeline(StandardScaler(), LogisticRegression(alpha=100, max_iter=500))
    return classifier.fit(seen.features.numpy(), _folders(seen.captions))


def _folders(captions):
    return [caption.split()[0] for caption in captions]
