"""Small models whose every parameter matters, and batches for them."""

import torch

from dalle_collab.config.model import ModelSettings
from dalle_collab.model import Dalle

SHAPE = {
    "depth": 5,
    "dim": 16,
    "heads": 2,
    "dim_head": 14,
    "text_seq_length": 5,
    "vocab_size": 20,
    "grid_size": 6,
    "codebook_size": 30,
}
PATTERNS = [
    ("full", "centred"),
    ("axial_row", "centred"),
    ("axial_col", "centred"),
    ("conv_like", "centred"),
    ("conv_like", "corner"),
]


def tiny_model(scale=0.5, **changes):
    torch.manual_seed(0)
    model = Dalle(ModelSettings(**SHAPE | changes))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("scale"):
                parameter.uniform_(0.8 * scale, 1.2 * scale)
            elif parameter.ndim == 1:
                parameter.add_(0.1 * torch.randn_like(parameter))
    return model


def batch_for(settings, size=2):
    random = torch.Generator().manual_seed(1)
    text = torch.randint(settings.vocab_size, (size, settings.text_seq_length), generator=random)
    text[0, -1] = 0
    return text, torch.randint(settings.codebook_size, (size, settings.image_positions), generator=random)


def gradient(model, batch):
    model.zero_grad()
    model(*batch).backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())
