"""Inductor's CPU code, played back as bare kernel calls: what a CUDA graph is to a GPU.

Around its kernels, generated code allocates a few dozen buffers in Python. After a branch has streamed its matrices
through the CPU's caches, that takes a tenth as long again. A tape keeps the buffers, and calls only the kernels.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

Tape = list[Callable[[], object]]

_tape: ContextVar[Tape] = ContextVar("tape")
_kernels: ContextVar[Tape] = ContextVar("kernels")  # apart, so that playing back records nothing


@contextmanager
def recording(of: ContextVar[Tape] = _tape) -> Iterator[Tape]:
    token = of.set([])
    try:
        yield of.get()
    finally:
        of.reset(token)


def backend(graph: torch.fx.GraphModule, examples: list[Any]) -> Callable[..., object]:
    """For torch.compile, and a function that gives its result in place. Each call adds one entry to the tape."""
    from torch import _inductor
    from torch._inductor.codecache import PyCodeCache

    loaded = len(PyCodeCache.modules)
    # With a higher threshold, the gate and its GELU are worked out again for each row of the matrix that follows.
    generated = _inductor.compile(graph, examples, {"size_asserts": False, "realize_reads_threshold": 1})
    for names in map(vars, PyCodeCache.modules[loaded:]):
        names |= {name: partial(_run_and_record, names[name]) for name in names if name.startswith("cpp_fused")}

    def call(*arguments: Any) -> object:
        with recording(_kernels) as kernels, _Operators() as operators:
            result = generated(*arguments)
        is_one_kernel = len(kernels) == 1 and not operators.were_called
        _tape.get().append(kernels[0] if is_one_kernel else partial(generated, *arguments))
        return result

    return call


def _run_and_record(kernel: Callable[..., object], *arguments: Any) -> object:
    _kernels.get([]).append(partial(kernel, *arguments))
    return kernel(*arguments)


class _Operators(TorchDispatchMode):
    """Notices work that generated code leaves to torch's own operators, which its kernels alone would not repeat."""

    were_called = False

    def __torch_dispatch__(self, operator: Any, _types: Any, arguments: Any = (), options: Any = None) -> Any:
        self.were_called = True
        return operator(*arguments, **options or {})
