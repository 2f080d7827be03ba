"""What a run is trained on: its data, tokenizer and codec, and the settings that follow from them."""

import hashlib
from functools import cached_property
from pathlib import Path

from dalle_collab.config.run import DEMO_DATA, TOKENIZER_OF_DATA, InputSettings, RunSettings
from dalle_collab.data import HELD_OUT, TRAIN, Dataset, Tokenizer
from dalle_collab.errors import UserError
from dalle_collab.files import staged


class Inputs:
    def __init__(self, settings: InputSettings, cache_dir: Path, cache_bytes: int) -> None:
        self._settings, self._cache_dir, self._cache_bytes = settings, cache_dir, cache_bytes

    @cached_property
    def train(self) -> Dataset:
        return self._open(TRAIN)

    @cached_property
    def held_out(self) -> Dataset | None:
        return self._open(HELD_OUT) if self.train.index.splits.get(HELD_OUT) else None

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if self._settings.tokenizer_path != TOKENIZER_OF_DATA:
            return Tokenizer.load(self._settings.tokenizer_path, self._cache_dir)
        if folder := self.train.asset("tokenizer"):
            return Tokenizer.load(folder)
        raise UserError("this data has no tokenizer of its own; name one with --tokenizer_path")

    @cached_property
    def assets(self) -> dict[str, Path]:
        """The folders that make a checkpoint self-contained."""
        codec = self.train.asset("codec") or self._named_codec()
        return {"tokenizer": self.tokenizer.folder} | ({"codec": codec} if codec else {})

    def resolve(self, run: RunSettings) -> RunSettings:
        """`run` with the model's sizes taken from the inputs, and without locations, which may hold secrets."""
        sizes = {
            "vocab_size": self.tokenizer.vocab_size,
            "grid_size": self.train.grid_size,
            "codebook_size": self.train.codebook_size,
        }
        model = run.model.model_validate(run.model.model_dump() | sizes)
        return run.model_copy(update={"model": model, "inputs": InputSettings()})

    def fingerprint(self, run: RunSettings) -> str:
        """Equal on two peers exactly when they may average."""
        content = self.resolve(run).model_dump_json(exclude={"inputs"}) + self.train.digest + self.tokenizer.digest
        return hashlib.sha256(content.encode()).hexdigest()[:32]

    def _open(self, split: str) -> Dataset:
        source: str | Path | None = self._settings.data
        if source is None:
            raise UserError("there is no data: pass --data with what dalle-collab prepare made, or --config demo")
        if source == DEMO_DATA:
            from dalle_collab.prepare import demo_dataset

            source = demo_dataset(self._cache_dir)
        return Dataset.open(source, self._cache_dir, split, cache_bytes=self._cache_bytes)

    def _named_codec(self) -> Path | None:
        if self._settings.codec is None:
            return None
        from dalle_collab.codec import load_codec

        codec = load_codec(self._settings.codec, self._cache_dir)
        if codec.codebook_size != self.train.codebook_size:
            raise UserError(f"the data has {self.train.codebook_size} codes, and its --codec {codec.codebook_size}")
        folder = self._cache_dir / "codecs" / codec.digest
        if not folder.exists():
            with staged(folder) as draft:
                codec.save(draft)
        return folder
