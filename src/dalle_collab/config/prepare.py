"""The settings of `dalle-collab prepare`."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from dalle_collab.config.base import Settings
from dalle_collab.config.peer import default_cache_dir


class PrepareSettings(Settings):
    source: str
    """A folder of captioned pictures, tars or Parquet files; one such file; or a Hub dataset."""
    out: Path
    """The folder to write."""
    codec: str = "patch"
    """A VQGAN's folder, file or Hub id; "small" for that preset's; or "patch", a codebook fitted to the pictures."""
    image_size: int | None = Field(None, ge=1, le=2048)
    """Pixels along each side. By default 32 for patch, and else the codec's own."""
    fit: Literal["crop", "pad"] = "crop"
    """How a picture becomes square: cut to its centre, or padded with white."""
    patch_size: int | None = Field(None, ge=1, le=64)
    """Pixels along each side of a patch. By default the smallest from 4 up that gives a grid of at most 16."""
    patches: int = Field(1024, ge=2, le=16384)
    """Size of the patch codebook."""
    caption_column: str | None = None
    """The column that holds captions, if it is not text, caption or prompt."""
    filter: bool = True
    """Leave out very short captions, and what NSFW, original_width and original_height columns rule out."""
    held_out: float = Field(0.02, ge=0, le=0.5)
    """The share of samples kept for evaluation, up to 10,000 of them."""
    device: str | None = None
    """Where a VQGAN runs. By default the GPU, if there is one."""
    workers: int | None = Field(None, ge=1, le=256)
    """Threads that decode pictures. By default one a core, up to 16."""
    ray_address: str | None = None
    """Decode and encode on this Ray cluster. "local" starts one."""
    push_to: str | None = Field(None, pattern=r"^[\w.-]+/[\w.-]+$")
    """Upload the result to this Hub dataset, as OWNER/NAME."""
    private: bool = True
    """False lets push_to make, or write to, a public dataset."""
    cache_dir: Path = Field(default_factory=default_cache_dir)
    """Where downloads are kept."""
