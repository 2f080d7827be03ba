"""The same prompts with the same seeds at every step, on a sheet small enough for a DHT record."""

import io
from collections.abc import Callable

from PIL import Image

from dalle_collab.data import Dataset, Order
from dalle_collab.evaluate.scores import SEED, evaluate
from dalle_collab.generate import contact_sheet, draw
from dalle_collab.pretrained import Pretrained
from dalle_collab.records import MAX_PICTURE_BYTES, Evaluation

PROMPTS, COLUMNS = 12, 4
PROMPT_CHARACTERS = 256
ROWS_SEARCHED = 1000


def evaluation_of(
    pretrained: Pretrained,
    dataset: Dataset,
    max_samples: int | None = None,
    *,
    batch_size: int | None = None,
    pictures_at_once: int | None = None,
    on_progress: Callable[[int], object] = lambda samples: None,
) -> Evaluation:
    """The scores, and pictures if the checkpoint has a codec to decode them."""
    checkpoint, picture = pretrained.checkpoint, b""
    scores = evaluate(pretrained, dataset, max_samples, batch_size=batch_size, on_progress=on_progress)
    prompts = _prompts(dataset) if checkpoint.asset("codec") else ()
    if prompts:
        pictures = draw(pretrained, prompts, seed=SEED, batch_size=pictures_at_once or batch_size)
        picture = compress(contact_sheet(pictures, prompts, COLUMNS))
    return Evaluation(
        generation=checkpoint.generation, step=checkpoint.step, scores=scores, prompts=prompts, picture=picture
    )


def _prompts(dataset: Dataset) -> tuple[str, ...]:
    """The first different captions of the evaluation's shuffle."""
    order, prompts = Order(dataset, SEED), dict[str, None]()
    for unit in order.units((0, min(dataset.size, ROWS_SEARCHED))):
        captions = dataset.rows(unit.shard).captions
        for row in order.shuffle(unit.pass_, unit.shard).rows[: unit.stop]:
            prompts |= {caption[:PROMPT_CHARACTERS]: None for caption in captions[row][:1]}
            if len(prompts) == PROMPTS:
                return tuple(prompts)
    return tuple(prompts)


def compress(sheet: Image.Image) -> bytes:
    """A JPEG that fits into a record, scaled down as far as it must be."""
    while True:
        sheet.save(file := io.BytesIO(), "JPEG", quality=88, subsampling=0)
        if file.tell() <= MAX_PICTURE_BYTES:
            return file.getvalue()
        sheet = sheet.resize((sheet.width * 4 // 5, sheet.height * 4 // 5), Image.Resampling.LANCZOS)
