"""The same few pictures, written in each layout."""

import csv
import io
import json
import tarfile
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from dalle_collab.cli.main import parse
from dalle_collab.codec import load_codec
from dalle_collab.data import HELD_OUT, TRAIN, Dataset

CAPTIONS = ["a red fox", "un café, très chaud", 'the "blue" bird; flying', "../x/y", "=1+1 <b>", "NULL"]


def picture(seed, size=(12, 12)):
    return encoded(Image.fromarray(np.random.default_rng(seed).integers(256, size=(*size, 3), dtype=np.uint8)))


def encoded(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


SAMPLES = [(picture(seed), caption) for seed, caption in enumerate(CAPTIONS)]


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def run_prepare(source, out, *options):
    arguments = [source, "--out", out, "--image_size", 8, "--cache_dir", out.parent / "cache", *options]
    parse("dalle-collab prepare", list(map(str, arguments))).run()
    return json.loads((out / "report.json").read_text())


def captions_in(out):
    splits = [Dataset.open(out, out.parent / "cache", split) for split in (TRAIN, HELD_OUT)]
    return sorted(row for split in splits for n in range(len(split.shards)) for row in split.rows(n).captions)


def pictures_in(out):
    dataset = Dataset.open(out, out.parent / "cache")
    rows = dataset.rows(0)
    return dict(zip((row[0] for row in rows.captions), load_codec(out).decode(rows.codes), strict=True))


def text_files():
    """Equal stems in different folders."""
    files = {f"{n}/deep/same.{'PNG' if n % 2 else 'png'}": content for n, (content, _) in enumerate(SAMPLES)}
    return files | {f"{n}/deep/same.txt": f"\n{caption}\r\n" for n, caption in enumerate(CAPTIONS)}


def bare_pictures():
    return {f"img/é{n}.png": content for n, (content, _) in enumerate(SAMPLES)}


def table(header=("file_name", "text"), **dialect):
    rows = [(f"img/é{n}.png", caption) for n, caption in enumerate(CAPTIONS)]
    csv.writer(text := io.StringIO(), **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return text.getvalue()


def metadata_csv():
    return bare_pictures() | {"metadata.csv": table()}


def metadata_jsonl():
    lines = [json.dumps({"file_name": f"img/é{n}.png", "prompt": caption}) for n, caption in enumerate(CAPTIONS)]
    files = bare_pictures() | {"metadata.jsonl": "\n".join(lines)}
    return {f"train/{name}": content for name, content in files.items()}


def metadata_parquet():
    rows = [{"file_name": f"img/é{n}.png", "caption": caption} for n, caption in enumerate(CAPTIONS)]
    return bare_pictures() | {"metadata.parquet": parquet(rows)}


def parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


def tar(files, mode="w"):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode=mode) as archive:
        for name, content in files.items():
            content = content if isinstance(content, bytes) else content.encode()
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


def _details(number):
    size = {"width": 12, "height": 12, "original_width": 300, "original_height": 200}
    return {"caption": CAPTIONS[number], "url": "", "key": f"{number:09}", "status": "success", **size}


def _downloads():
    files = {}
    for n, (content, caption) in reversed(list(enumerate(SAMPLES))):
        files |= {f"{n:09}.png": content, f"{n:09}.txt": caption, f"{n:09}.json": json.dumps(_details(n))}
    return files


def _beside():
    return {"00000.parquet": parquet(list(map(_details, range(len(SAMPLES))))), "00000_stats.json": '{"count": 7}'}


def img2dataset_files():
    return {f"00000/{name}": content for name, content in _downloads().items()} | _beside()


def img2dataset_webdataset():
    return {"00000.tar": tar(_downloads())} | _beside()


def img2dataset_parquet():
    rows = [_details(n) | {"jpg": content} for n, (content, _) in enumerate(SAMPLES)]
    failed = _details(0) | {"status": "failed_to_download", "jpg": None, "original_width": None}
    return {"00000.parquet": parquet([failed, *rows]), "00000_stats.json": "{}"}


def datasets_parquet():
    rows = [{"image": {"bytes": content, "path": None}, "text": caption} for content, caption in SAMPLES]
    return {"data/train-00000-of-00001.parquet": parquet(rows), "README.md": "# A dataset"}


def compressed_tar():
    return {"all.tar.gz": tar({f"./{name}": content for name, content in metadata_csv().items()}, "w:gz")}


def zipped():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in (text_files() | {"__MACOSX/0/deep/._same.png": "resource fork"}).items():
            archive.writestr(name, content)
    return {"all.zip": file.getvalue()}


LAYOUTS = [
    *(text_files, metadata_csv, metadata_jsonl, metadata_parquet, datasets_parquet, compressed_tar, zipped),
    *(img2dataset_files, img2dataset_webdataset, img2dataset_parquet),
]
