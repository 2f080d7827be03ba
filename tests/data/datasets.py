"""Small datasets whose rows can be told apart: row `i` has the caption "row i", and `i` as its first code."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dalle_collab.codec import PatchCodec
from dalle_collab.data import HELD_OUT, TRAIN, Order, Reader, Tokenizer
from dalle_collab.data.index import INDEX_NAME, Index
from dalle_collab.data.shards import to_table
from dalle_collab.prepare.assemble import commit, write_dataset, write_more_shards


def numbered_dataset(folder, sizes=(7, 1, 12), held_out=3):
    codec = PatchCodec({}, {"patches": np.arange(256 * 3).astype(np.uint8).reshape(256, 1, 1, 3)}, image_size=2)
    numbers = np.split(np.arange(sum(sizes) + held_out), np.cumsum(sizes))
    tables = [to_table([[f"row {i}", f"line {i}"] for i in part], np.repeat(part[:, None], 4, 1)) for part in numbers]
    write_dataset(folder, {TRAIN: tables[:-1], HELD_OUT: tables[-1:] if held_out else []}, codec)
    return folder


def extend_dataset(folder, tables):
    index = write_more_shards(folder, Index.parse((folder / INDEX_NAME).read_bytes(), folder), tables)
    commit(folder, index)
    return index


def write_2021(path, rows, drop=()):
    """Each of `rows` overrides some columns of a row that passes the filter."""
    usual = {"caption": "a cat", "NSFW": "UNLIKELY", "original_width": 300, "original_height": 200}
    rows = [{"code": np.full(1024, i, np.int16).tobytes(), **usual, **row} for i, row in enumerate(rows)]
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows).drop_columns(list(drop)), path)


def reader_of(dataset, tokenizer=None, seed=0):
    return Reader(Order(dataset, seed), tokenizer or Tokenizer.load(dataset.asset("tokenizer")), text_length=8)


def one_pass(dataset, tokenizer=None):
    return sorted(reader_of(dataset, tokenizer).read((0, dataset.size)).image[:, 0].tolist())


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
