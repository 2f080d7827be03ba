"""Taking Python out of a decoding step, by recording it once and playing it back.

Both recorders need a step that reads and writes the same tensors every time.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from dalle_collab.model import tape
from dalle_collab.model.compiler import Compiled
from dalle_collab.model.layers import View
from dalle_collab.model.stack import Branch


class CompiledStack:
    """`stack.run`, compiled. After the first call it goes straight to the generated code, because torch.compile's
    checks on the way there take a third as long as a branch does on a CPU."""

    def __init__(self, branches: Sequence[Branch], weights: Sequence[Tensor], like: Tensor) -> None:
        self.streams = [torch.empty_like(like), torch.empty_like(like)]
        compiled = Compiled(_decode_in_place, backend=tape.backend, dynamic=False)
        self.calls: tape.Tape = []
        for number, (compute, view, uses) in enumerate(branches):
            x, residual = self.streams[number % 2], self.streams[1 - number % 2]
            self.calls.append(partial(compiled, compute, view, x, residual, [weights[place] for place in uses]))

    def __call__(self, embedded: Tensor) -> Tensor:
        for stream in self.streams:
            stream.copy_(embedded)
        with tape.recording() as recorded:
            for call in self.calls:
                call()
        if len(recorded) == len(self.calls):  # not so if compiling failed, or when these are already the recorded ones
            self.calls = recorded
        return (self.streams[0] + self.streams[1]) / 2


def _decode_in_place(
    compute: Callable[..., Tensor], view: View, x: Tensor, residual: Tensor, weights: list[Tensor]
) -> Tensor:
    return residual.copy_(compute(view, x, residual, weights))


class CudaGraph:
    """Runs `step` once as it is, which compiles it and warms up cuBLAS, and from then on as one launch."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.graph: torch.cuda.CUDAGraph | None = None

    def run(self, step: Callable[[], None]) -> None:
        with torch.cuda.device(self.device):
            if self.graph is not None:
                self.graph.replay()
                return
            side = torch.cuda.Stream()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                step()
            torch.cuda.current_stream().wait_stream(side)
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph, stream=side, capture_error_mode="thread_local"):
                step()  # recorded, not run
