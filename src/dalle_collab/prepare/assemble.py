"""Writing a dataset's folder. The index goes last, so a reader never sees half a dataset."""

import hashlib
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import get_args

import pyarrow as pa

from dalle_collab.codec import Codec
from dalle_collab.data import HELD_OUT, TRAIN, Tokenizer
from dalle_collab.data.index import EARLIER_INDEXES, INDEX_NAME, AssetName, File, Index, Shard
from dalle_collab.data.shards import write_shard
from dalle_collab.data.tokenizer import DEFINITION_NAME, DETAILS_NAME
from dalle_collab.util.files import STAGING_PREFIX, staged

TOKENIZER_CHARACTERS = 2**21
MIN_VOCAB_SIZE, CHARACTERS_AN_ID = 2048, 256
"""So the vocabulary grows with the captions, up to 8,192."""
SHARDS_A_FOLDER = 4096
"""The Hub holds at most 10,000 files in a folder."""


def write_dataset(
    folder: Path, splits: Mapping[str, Iterable[pa.Table]], codec: Codec, vocab_size: int | None = None
) -> Index:
    index = write_files(folder, splits, codec, vocab_size)
    commit(folder, index)
    return index


def write_files(
    folder: Path,
    splits: Mapping[str, Iterable[pa.Table]],
    codec: Codec,
    vocab_size: int | None = None,
    tokenizer: Tokenizer | None = None,
) -> Index:
    """Each table becomes a shard. A new tokenizer sees the first training captions, so rows should be shuffled."""
    captions: list[str] = []
    seen = 0
    shards: dict[str, list[Shard]] = {split: [] for split in splits}
    for split, tables in splits.items():
        for number, table in enumerate(tables):
            shards[split].append(_write_shard(folder, split, number, table, codec.digest))
            if split == TRAIN and seen < TOKENIZER_CHARACTERS:
                fresh = [caption for row in table["captions"].to_pylist() for caption in row]
                captions += fresh
                seen += sum(map(len, fresh))
    codec.save(folder / "codec")
    if tokenizer:
        for name in (DEFINITION_NAME, DETAILS_NAME):
            _write(folder / "tokenizer" / name, (tokenizer.folder / name).read_bytes())
    else:
        fitting = max(MIN_VOCAB_SIZE, min(seen, TOKENIZER_CHARACTERS) // CHARACTERS_AN_ID // 1024 * 1024)
        Tokenizer.fit(captions, vocab_size or fitting, folder / "tokenizer")
    return Index(
        grid_size=codec.grid_size,
        codebook_size=codec.codebook_size,
        codec_digest=codec.digest,
        splits={split: tuple(listed) for split, listed in shards.items()},
        assets={
            asset: tuple(File.describe(folder, path) for path in sorted((folder / asset).glob("[!.]*")))
            for asset in get_args(AssetName)
        },
    )


def write_more_shards(folder: Path, earlier: Index, tables: Iterable[pa.Table]) -> Index:
    """Training shards, after those that are there."""
    assert earlier.codec_digest
    shards = earlier.splits[TRAIN]
    for table in tables:
        shards += (_write_shard(folder, TRAIN, len(shards), table, earlier.codec_digest),)
    return earlier.model_copy(update={"splits": earlier.splits | {TRAIN: shards}})


def commit(folder: Path, index: Index) -> None:
    """An earlier index stays, for the runs that have pinned it."""
    if (folder / INDEX_NAME).exists():
        earlier = (folder / INDEX_NAME).read_bytes()
        _write(folder / EARLIER_INDEXES / f"{hashlib.sha256(earlier).hexdigest()}.json", earlier)
    _write(folder / INDEX_NAME, index.serialize())


def clear_leftovers(folder: Path, index: Index | None) -> None:
    """Of a run that was killed while it wrote."""
    listed = index.files() if index else {}
    for pattern in (f"{where}{split}-[0-9]*.parquet" for where in ("", "shards-*/") for split in (TRAIN, HELD_OUT)):
        for shard in folder.glob(pattern):
            if shard.relative_to(folder).as_posix() not in listed:
                shard.unlink()
    for draft in list(folder.rglob(f"{STAGING_PREFIX}*")):
        shutil.rmtree(draft)


def _write_shard(folder: Path, split: str, number: int, table: pa.Table, codec_digest: str) -> Shard:
    subfolder = f"shards-{number // SHARDS_A_FOLDER}" if number >= SHARDS_A_FOLDER else ""
    path = folder / subfolder / f"{split}-{number:05}.parquet"
    with staged(path) as draft:
        write_shard(draft, table, codec_digest)
    return Shard.describe(folder, path, rows=len(table))


def _write(path: Path, content: bytes) -> None:
    with staged(path) as draft:
        draft.write_bytes(content)
