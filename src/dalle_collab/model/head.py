"""From the last hidden states to logits and the loss. `length` is the text's, and `text_ids` is where codes begin."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

IMAGE_WEIGHT = 7


class TiedEmbedding(torch.autograd.Function):
    """The embedded tokens, and the same matrix for the head. The embedding's few rows of gradient are added into the
    head's, where autograd would fill a second gradient of the whole matrix."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(tokens)
        return F.embedding(tokens, weight), weight.detach()

    @staticmethod
    def backward(ctx: Any, embedded_grad: Tensor, head_grad: Tensor) -> tuple[None, Tensor]:
        (tokens,) = ctx.saved_tensors
        return None, head_grad.index_add_(0, tokens.flatten(), embedded_grad.flatten(0, 1))


def logits(length: int, text_ids: int, hidden: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Each position is scored against only the ids that may follow it. The last one predicts nothing."""
    sizes = [text_ids, len(weight) - text_ids]
    weights, biases = weight.to(hidden.dtype).split(sizes), bias.to(hidden.dtype).split(sizes)
    parts = hidden[:, :length].contiguous(), hidden[:, length:-1].contiguous()
    text, image = (F.linear(*arguments).float() for arguments in zip(parts, weights, biases, strict=True))
    return text, image


def loss(length: int, text_ids: int, hidden: Tensor, weight: Tensor, bias: Tensor, tokens: Tensor) -> Tensor:
    text, image = logits(length, text_ids, hidden, weight, bias)
    text_loss = cross_entropy(text, tokens[:, 1 : length + 1])
    image_loss = cross_entropy(image, tokens[:, length + 1 :] - text_ids)
    return (text_loss + IMAGE_WEIGHT * image_loss) / (1 + IMAGE_WEIGHT)


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())
