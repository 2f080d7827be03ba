"""Records as a swarm would publish them."""

import hashlib
import io
import json

from PIL import Image

from dalle_collab.config.run import OptimizerSettings, RunSettings
from dalle_collab.records import (
    Author,
    Credit,
    Evaluation,
    Head,
    Notice,
    Scores,
    Snapshot,
    Status,
    StepRecord,
    add_credit,
)

RUN = RunSettings(experiment_prefix="garden", optimizer=OptimizerSettings(warmup_steps=4, total_steps=100))
NOTICE = Notice(settings=RUN, fingerprint="f" * 32)


def author(name, role="trainer"):
    return Author(f"peer-of-{len(name)}-{digest(name)}", f"invite-{digest(name)}", name, role)


def digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


ADA, BO, CY = author("Ada"), author("Bo"), author("Cy")


def head(step, generation=0):
    return Head(generation=generation, step=step, samples=100 * step, digest=digest(generation, step))


def status(step, generation=0, origin=0, **changes):
    lineage = tuple(digest(generation, earlier) for earlier in range(step - 1, origin - 1, -1)[:8])
    usual = {"role": "trainer", "activity": "training", "device": "RTX 3060", "fingerprint": NOTICE.fingerprint}
    return Status(**usual | {"head": head(step, generation), "lineage": lineage, "samples_per_second": 50} | changes)


def evaluation(step, generation=0, loss=3.0):
    Image.new("RGB", (40, 30), (step, 90, 200)).save(picture := io.BytesIO(), "PNG")
    scores = Scores(samples=64, loss=loss, text_loss=1, image_loss=2, text_accuracy=0.75, image_accuracy=0.25)
    return Evaluation(generation=generation, step=step, scores=scores, prompts=("a rose",), picture=picture.getvalue())


def snapshot(step, shares, generation=0, first=1, time=0.0, origin=None, **changes):
    """The swarm at `step`. The trainers have given these samples to each since `first`. The loss is 10 / step."""
    origin, samples = (first - 1 if generation else 0) if origin is None else origin, sum(shares.values())
    alike = {"generation": generation, "peers": len(shares), "samples": samples, "samples_per_second": samples}
    alike |= {"round_seconds": 0.5, "round_attempts": 1, "time": time}
    steps = [StepRecord(step=at, loss=10 / at, samples_before=100 * (at - 1), **alike) for at in range(first, step + 1)]
    usual = {
        "head": head(step, generation),
        "notice": NOTICE,
        "statuses": {trainer: status(step, generation, origin) for trainer in shares},
        "steps": tuple(steps),
        "credit": add_credit(Credit(who.invite, who.name, step * own, step) for who, own in shares.items()),
    }
    return Snapshot(time=time, **usual | changes)


def healthy(step, generation=0, **changes):
    return snapshot(step, {ADA: 75, BO: 25}, generation, **changes)


def logged(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def places(lines):
    return [(line["generation"], line["step"]) for line in lines]
