"""How checkpoints are named within a folder of checkpoints."""

import re
from pathlib import Path
from typing import NamedTuple

_NAME = re.compile(r"generation-(\d+)-step-(\d+)(?:\.(\d+))?")


class Place(NamedTuple):
    """Sorts from earliest to latest: a rollback starts a new generation at a lower step."""

    generation: int
    step: int
    revision: int = 0
    """Saving a step again makes a new folder, so that there is no moment without one."""

    def __str__(self) -> str:
        return f"generation-{self.generation}-step-{self.step:06d}" + (f".{self.revision}" if self.revision else "")


def place_of(folder: Path) -> Place:
    match = _NAME.fullmatch(folder.name)
    assert match, folder
    return Place(*map(int, match.groups("0")))


def latest_first(root: Path) -> list[Path]:
    return sorted((path for path in root.glob("*") if _NAME.fullmatch(path.name)), key=place_of, reverse=True)
