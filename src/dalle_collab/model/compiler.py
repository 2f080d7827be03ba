"""Compiling the few distinct branches once, for use at every depth."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch

from dalle_collab.config.model import ModelSettings
from dalle_collab.util.errors import is_out_of_memory

logger = logging.getLogger(__name__)

# Attention kinds times batch shapes times training and decoding outnumber torch's default of 8.
VARIANTS = 64


def worth_compiling(settings: ModelSettings, decoding: bool) -> bool:
    """Training repays the wait from a quarter of `small`'s work a sample, and decoding from half of `paper`'s."""
    return settings.depth * settings.positions * settings.dim**2 >= (4e10 if decoding else 3e8)


@functools.cache
class Compiled:
    """`function` through torch.compile, or as it is on a machine where that fails, such as one with no C++ compiler."""

    def __init__(self, function: Callable[..., torch.Tensor], dynamic: bool | None = None, **options: Any) -> None:
        from torch._dynamo import config, exc
        from torch._functorch import config as autograd_config

        self.plain, self.failures = function, (exc.TorchDynamoException, exc.FailOnRecompileLimitHit)
        compiled = torch.compile(function, fullgraph=True, dynamic=dynamic, options=options, recompile_limit=VARIANTS)  # type: ignore[call-overload]
        configured = autograd_config.patch(
            force_non_lazy_backward_lowering=True,  # when it first runs, it is too late to do without it
            autograd_cache_allow_custom_autograd_functions=True,  # or every start traces the backward pass anew
        )
        self.compiled = None if config.disable else configured(compiled)

    def __call__(self, *arguments: Any) -> torch.Tensor:
        if self.compiled:
            try:
                return self.compiled(*arguments)
            except self.failures as error:
                if is_out_of_memory(error):  # a smaller batch may well compile
                    raise
                reason = str(error).partition("\n")[0]
                logger.warning("Running %s uncompiled, which is slower: %s", self.plain.__name__, reason)
                self.compiled = None
        return self.plain(*arguments)
