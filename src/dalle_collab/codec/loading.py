"""Finding out what kind of codec a name stands for, and loading it."""

import json
import pkgutil
from pathlib import Path

from safetensors import SafetensorError
from safetensors.numpy import load_file

from dalle_collab.codec.base import DESCRIPTION_NAME, FORMAT_VERSION, WEIGHTS_NAME, Codec
from dalle_collab.errors import UserError

# By name, because the neural ones import torch.
KINDS = {"patch": "patch:PatchCodec", "diffusers": "vq_model:DiffusersCodec", "taming": "taming:TamingCodec"}


def load_codec(
    spec: str | Path,
    cache_dir: Path | None = None,
    *,
    image_size: int | None = None,
    device: str = "cpu",
    expected_digest: str | None = None,
) -> Codec:
    """`spec` is a saved codec, a prepared dataset or checkpoint that holds one, or what `sources.read_foreign` takes."""
    path = Path(spec).expanduser()
    saved = next((folder for folder in (path, path / "codec") if (folder / DESCRIPTION_NAME).is_file()), None)
    try:
        if saved:
            description = json.loads((saved / DESCRIPTION_NAME).read_bytes())
            if description["format_version"] != FORMAT_VERSION:
                raise ValueError(f"its format is not version {FORMAT_VERSION}; upgrade dalle-collab")
            kind, config, usual_size = description["kind"], description["config"], description["image_size"]
            weights = load_file(saved / WEIGHTS_NAME)
        else:
            from dalle_collab.codec.sources import read_foreign

            kind, config, weights, usual_size = read_foreign(str(spec), cache_dir)
        codec_class = pkgutil.resolve_name(f"{__package__}.{KINDS[kind]}")
        codec: Codec = codec_class(config, weights, image_size or usual_size, str(device))
    except KeyError as error:
        raise UserError(f"the codec {spec} cannot be used: {error} is missing or unknown") from error
    except (ValueError, TypeError, OSError, SafetensorError) as error:
        raise UserError(f"the codec {spec} cannot be used: {error}") from error
    if expected_digest not in (None, codec.digest):
        raise UserError(f"{spec} is not the codec that these codes were made with: its hash differs")
    return codec
