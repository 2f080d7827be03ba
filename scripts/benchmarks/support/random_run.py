"""Random data and a tokenizer that make the real commands build a model of any given shape."""

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers

from dalle_collab.codec import PatchCodec
from dalle_collab.data import HELD_OUT, TRAIN
from dalle_collab.data.shards import to_table
from dalle_collab.data.tokenizer import _save
from dalle_collab.prepare.assemble import write_dataset

PATCH, WORDS_A_CAPTION = 8, 12


def flags_for(settings, folder):
    """Writes `data` and `tokenizer` into the folder."""
    random = np.random.default_rng(0)

    def shards(rows):
        words = random.integers(settings.vocab_size, size=(rows, WORDS_A_CAPTION))
        codes = random.integers(settings.codebook_size, size=(rows, settings.image_positions))
        return [to_table([[" ".join(map(str, caption))] for caption in words], codes)]

    patches = random.integers(256, size=(settings.codebook_size, PATCH, PATCH, 3), dtype=np.uint8)
    codec = PatchCodec({}, {"patches": patches}, PATCH * settings.grid_size)
    write_dataset(folder / "data", {TRAIN: shards(2000), HELD_OUT: shards(512)}, codec)
    numbers = Tokenizer(models.WordLevel({str(word): word for word in range(settings.vocab_size)}, unk_token="2"))
    numbers.pre_tokenizer = pre_tokenizers.Whitespace()
    flags = ["--data", folder / "data", "--tokenizer_path", _save(folder / "tokenizer", numbers.to_str().encode(), 1)]
    for name in ("depth", "dim", "heads", "dim_head", "text_seq_length"):
        flags += [f"--{name}", getattr(settings, name)]
    return flags
