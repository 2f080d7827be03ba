"""Rebuilds the demo's pictures and codebook from Fashion-MNIST (Debian: apt install dataset-fashion-mnist).

usage: python scripts/build_demo_pictures.py [FOLDER_WITH_THE_IDX_FILES]
"""

import gzip
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from dalle_collab.codec import PatchCodec
from dalle_collab.prepare import demo

PICTURES_A_GARMENT = 800
COLUMNS = 100
QUALITY = 88


def main(folder=Path("/usr/share/datasets/fashion-mnist")):
    pictures = read_idx(Path(folder, "train-images-idx3-ubyte.gz"), 16).reshape(-1, demo.SIDE, demo.SIDE)
    labels = read_idx(Path(folder, "train-labels-idx1-ubyte.gz"), 8)
    by_garment = [pictures[labels == label][:PICTURES_A_GARMENT] for label in range(len(demo.GARMENTS))]
    rows = np.stack(by_garment, axis=1).reshape(-1, COLUMNS, demo.SIDE, demo.SIDE).swapaxes(1, 2)
    Image.fromarray(rows.reshape(-1, COLUMNS * demo.SIDE)).save(demo.SHEET, quality=QUALITY, method=6)

    training = demo.demo_pictures()[demo.HELD_OUT_PICTURES :]
    tinted = np.concatenate([demo.tint(training, colour) for colour in demo.TINTS])
    PatchCodec.fit(tinted, patch_size=4, codebook_size=1024).save(demo.FILES)


def read_idx(path, header_bytes):
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)


if __name__ == "__main__":
    main(*sys.argv[1:])
