"""Reading tensors from a foreign checkpoint without running anything that it names."""

import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from torch.serialization import get_unsafe_globals_in_checkpoint, safe_globals


class _Inert:
    """Stands in for a class or a function that weights-only loading does not know."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...


class _InertDict:
    def __new__(cls, *_: object) -> Any:
        return OrderedDict()  # weights-only loading sets items on no other kind of mapping


def load_inert(path: Path) -> Any:
    try:
        names = get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
        with safe_globals([(_InertDict if name.lower().endswith("dict") else _Inert, name) for name in names]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, EOFError, RuntimeError, LookupError) as error:
        raise ValueError(f"{path.name} is damaged, or holds objects that cannot be skipped safely") from error
