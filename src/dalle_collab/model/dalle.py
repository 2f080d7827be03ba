"""The model: its parameters, and what can be asked of it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dalle_collab import device as devices
from dalle_collab.config.model import AttentionKind, ModelSettings
from dalle_collab.config.peer import Precision
from dalle_collab.model import head, layers, memory, stack
from dalle_collab.model.attention import Attend, BlockSparse, choose_attention
from dalle_collab.model.compiler import Compiled, worth_compiling
from dalle_collab.model.decoding.decoder import Decoder
from dalle_collab.model.decoding.sampling import Guide, Sampler
from dalle_collab.model.layers import View
from dalle_collab.model.packing import Packing, computed_text
from dalle_collab.model.patterns import Pattern
from dalle_collab.model.rotary import Rotation, initial_angles
from dalle_collab.model.sequence import SequenceView, Shift, neighbours
from dalle_collab.util.errors import UserError

UNUSUAL_BATCH = 5  # no other dimension has this size, so the compiler can tell which is the batch


class Score(NamedTuple):
    """Sums over a batch: cross-entropy in nats, tokens whose likeliest id was the right one, and all tokens."""

    text_loss: float
    image_loss: float
    text_correct: int
    image_correct: int
    text_tokens: int
    image_tokens: int


class Dalle(nn.Module):
    """Captions are `text`, [batch, text_seq_length] ids. Pictures are `image`, [batch, grid_size ** 2] codes."""

    angles: Tensor

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        self.settings = settings
        dim, inner, plan = settings.dim, settings.heads * settings.dim_head, settings.layers()
        self.tokens = nn.Linear(dim, settings.text_ids + settings.codebook_size)  # the embedding and the head
        self.attentions = nn.ModuleList(
            nn.ModuleDict({"qkv": nn.Linear(dim, 3 * inner, bias=False), "out": nn.Linear(inner, dim)})
            for _ in {layer.attention for layer in plan}
        )
        self.feed_forwards = nn.ModuleList(
            nn.ModuleDict({"up": nn.Linear(dim, 8 * dim), "down": nn.Linear(4 * dim, dim)})
            for _ in {layer.feed_forward for layer in plan}
        )
        self.layers = nn.ModuleList(
            nn.ModuleDict({"attention": _BranchVectors(dim, depth), "feed_forward": _BranchVectors(dim, depth)})
            for depth in range(1, settings.depth + 1)
        )
        self.norm = nn.LayerNorm(dim)
        self.register_buffer("angles", initial_angles(settings))
        self._uses = self._find_uses()
        self.configure("cpu", "fp32")

    @classmethod
    def from_state(cls, settings: ModelSettings, state: Mapping[str, Tensor]) -> Self:
        """A model that takes over the tensors of a `state_dict()`, with no time spent on initialising."""
        with torch.device("meta"):
            model = cls(settings)
        expected = model.state_dict()
        for name in sorted(expected.keys() | state.keys()):
            if name not in expected or name not in state or state[name].shape != expected[name].shape:
                raise UserError(f"the weights do not fit the model's settings, at {name}")
        model.load_state_dict({name: tensor.float() for name, tensor in state.items()}, assign=True)
        return model

    @classmethod
    def parameter_shapes(cls, settings: ModelSettings) -> dict[str, torch.Size]:
        with torch.device("meta"):
            return {name: parameter.shape for name, parameter in cls(settings).named_parameters()}

    def configure(
        self,
        device: str | torch.device,
        precision: Precision = "auto",
        kept_layers: int | None = None,
        compiled: bool | None = None,
    ) -> Self:
        """Choose where and how to compute. None of it changes the results, beyond rounding.

        `kept_layers` keep their activations and the rest recompute them; None keeps as many as fit.
        By default a model is `compiled` if it is large enough to repay the wait.
        """
        if kept_layers is not None and kept_layers < 0:
            raise UserError("kept_layers cannot be negative")
        device = devices.resolve_device(device)
        self.precision, self.is_exact = devices.resolve_precision(precision, device), precision == "fp32"
        self.kept_layers = kept_layers
        self._compiled = compiled
        self._spare_memory: dict[torch.device, int] = {}
        self._tables: dict[torch.device, tuple[Tensor, dict[AttentionKind, Attend]]] = {}
        return self if self.tokens.weight.is_meta else self.to(device)

    def round_shared_weights(self) -> Self:
        """For a model that is never stepped itself: keep the shared matrices only in the precision of the products.
        That changes no result, frees their fp32 copies and saves a cast in every pass. Gradients stay fp32."""
        for parameter in self._shared_parameters():
            parameter.data = parameter.data.to(self.dtype)
            parameter.grad_dtype = torch.float32
        return self

    @property
    def device(self) -> torch.device:
        return self.tokens.weight.device

    @property
    def dtype(self) -> torch.dtype:
        """That of the matrix products. Gradients and residual streams are always fp32."""
        return devices.DTYPES[self.precision]

    def forward(self, text: Tensor, image: Tensor, room: int | None = None) -> Tensor:
        """The mean loss. A caller that has moved `text` to a GPU passes the `room_for` it from before."""
        settings = self.settings
        loss = Compiled(head.loss) if self.compiles() and torch.is_grad_enabled() else head.loss
        inputs, targets = self._head_inputs(text, image, room)
        return loss(settings.text_ids, settings.text_loss_weight, *inputs, *targets)

    def logits(self, text: Tensor, image: Tensor) -> tuple[Tensor, Tensor]:
        """The predictions of the text, over the text ids, and of the image, over the codes."""
        inputs, _ = self._head_inputs(text, image)
        of_text, of_image = head.logits(self.settings.text_seq_length, self.settings.text_ids, *inputs)
        return of_text, of_image

    @torch.no_grad()
    def score(self, text: Tensor, image: Tensor) -> Score:
        """A model that is not trained to predict text scores no text tokens."""
        settings, (inputs, targets) = self.settings, self._head_inputs(text, image)
        predicted = head.logits(settings.text_seq_length, settings.text_ids, *inputs, settings.text_loss_weight > 0)

        def sums(logits: Tensor, target: Tensor) -> tuple[float, int, int]:
            correct, counted = logits.argmax(-1) == target, target != head.NOT_PREDICTED
            return head.cross_entropy(logits, target).item(), int(correct.sum()), int(counted.sum())

        of_text = sums(predicted[0], targets[0]) if settings.text_loss_weight else (0.0, 0, 0)
        return Score._make(chain.from_iterable(zip(of_text, sums(predicted[-1], targets[1]), strict=True)))

    @torch.no_grad()
    def generate(
        self,
        text: Tensor,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        *,
        guidance: float | None = None,
        negative_prompt: Tensor | None = None,
        prefix: Tensor | None = None,
        noise: Tensor | None = None,
        on_cell: Callable[[], object] = lambda: None,
    ) -> Tensor:
        """Image codes for each row of `text`. Equally long runs of one prompt share the work on it.

        `guidance` pushes away from `negative_prompt`, which is ids like `text` and by default the empty caption.
        `prefix` is the codes that the pictures begin with. Either may be one row for all.
        `noise` is all the randomness, one number in [0, 1) for each code. By default torch's global generator draws it.
        """
        sample = Sampler(temperature, top_k, top_p)
        guide = Guide(self.settings, guidance, negative_prompt)
        given = self._first_codes(prefix, len(text))
        decoder = Decoder(self, guide.prompts(text))
        noise = torch.rand(len(text), self.settings.image_positions) if noise is None else noise
        codes: list[Tensor] = []
        for cell, cell_noise in enumerate(noise.to(self.device).T):
            if codes:
                decoder.advance(codes[-1].repeat(guide.streams))
            codes.append(given[cell] if cell < len(given) else sample(guide.mix(decoder.logits), cell_noise))
            on_cell()
        return torch.stack(codes, dim=1)

    def room_for(self, text: Tensor) -> int:
        """The least of the settings' `text_rooms` that holds these captions."""
        rooms = self.settings.text_rooms
        if len(rooms) == 1 or not text.is_cpu:  # on a GPU, looking would stall it
            return rooms[-1]
        needed = int(computed_text(text, self.settings.end_id).sum())
        return next(room for room in rooms if room * len(text) >= needed)

    def compiles(self, decoding: bool = False) -> bool:
        if self._compiled is None:
            return worth_compiling(self.settings, decoding) and devices.can_compile(self.device)
        return self._compiled

    def compile_for_any_batch(self) -> None:
        """Or the compiler would start with the first batch's sizes fixed, and start again as each of them changed."""
        settings, count = self.settings, UNUSUAL_BATCH
        text = torch.full([count, settings.text_seq_length], settings.end_id)
        sizes = count, count * settings.positions, count * (self.room_for(text) + settings.image_positions)
        try:
            with torch.compiler.config.patch(dynamic_values=",".join(map(str, sizes))):  # type: ignore[attr-defined]
                self(text, text.new_zeros(count, settings.image_positions)).backward()
        finally:
            self.zero_grad()

    def layers_kept(self, batch: int) -> int:
        """How many layers keep their activations at this batch size."""
        if self.kept_layers is not None:
            return min(self.kept_layers, self.settings.depth)
        return self.layers_that_fit(batch)

    def layers_that_fit(self, batch: int) -> int:
        if self.device not in self._spare_memory:  # asked once: later, our own freed memory would count as taken
            self._spare_memory[self.device] = devices.spare_memory(self.device)
        parameters = sum(parameter.numel() for parameter in self.parameters())
        return memory.layers_that_fit(self.settings, parameters, self.dtype, batch, self._spare_memory[self.device])

    def text_tokens(self, text: Tensor) -> Tensor:
        """The start token, then the text with each 0 replaced by its position's own id."""
        settings = self.settings
        text = self._checked("text", text, settings.text_seq_length, settings.vocab_size)
        stand_ins = torch.arange(settings.vocab_size, settings.text_ids, device=self.device)
        return F.pad(torch.where(text == 0, stand_ins, text), (1, 0))

    def working_weights(self) -> list[Tensor]:
        """The stack's parameters, with the shared ones cast. Nothing is cached, so nothing can go stale."""
        shared = [parameter.detach().to(self.dtype) for parameter in self._shared_parameters()]
        return shared + [parameter.detach() for parameter in self.layers.parameters()]

    def branches(self, views: Iterable[tuple[View, View]], compiled: bool = False) -> list[stack.Branch]:
        """The stack, given each layer's views for attention and for the feed-forward."""
        functions = [Compiled(f) if compiled else f for f in (layers.attention, layers.feed_forward)]
        return [
            stack.Branch(*branch)
            for layer_views, layer_uses in zip(views, self._uses, strict=True)
            for branch in zip(functions, layer_views, layer_uses, strict=True)
        ]

    def _shared_parameters(self) -> list[nn.Parameter]:
        return [*self.attentions.parameters(), *self.feed_forwards.parameters()]

    def _stack_parameters(self) -> list[nn.Parameter]:
        return [*self._shared_parameters(), *self.layers.parameters()]

    def _find_uses(self) -> list[list[list[int]]]:
        """For each branch of each layer, the places of its weights among `working_weights()`."""
        places = {parameter: place for place, parameter in enumerate(self._stack_parameters())}
        uses = []
        for own, layer in zip(self.layers, self.settings.layers(), strict=True):
            shared = self.attentions[layer.attention], self.feed_forwards[layer.feed_forward]
            branches = zip(own.children(), shared, strict=True)
            uses.append([[places[p] for module in modules for p in module.parameters()] for modules in branches])
        return uses

    def _checked(self, name: str, ids: Tensor, length: int, limit: int) -> Tensor:
        if ids.ndim != 2 or ids.shape[1] != length or not len(ids) or ids.is_floating_point():
            raise UserError(f"{name} must be integers of shape [batch, {length}], not {ids.dtype} {list(ids.shape)}")
        if ids.is_cpu and not 0 <= int(ids.min()) <= int(ids.max()) < limit:  # on a GPU, looking would stall it
            raise UserError(f"{name} has ids outside 0 to {limit - 1}")
        return ids.to(self.device, torch.int64, non_blocking=self.device.type != "cpu" and ids.is_pinned())

    def _first_codes(self, prefix: Tensor | None, batch: int) -> Sequence[Tensor]:
        if prefix is None or not prefix.numel():
            return ()
        if prefix.ndim != 2 or len(prefix) not in (1, batch):
            raise UserError(f"prefix must have one row, or one for each of the {batch} prompts")
        length = min(prefix.shape[1], self.settings.image_positions)
        return self._checked("prefix", prefix, length, self.settings.codebook_size).expand(batch, -1).unbind(1)

    def _head_inputs(
        self, text: Tensor, image: Tensor, room: int | None = None
    ) -> tuple[tuple[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]:
        """The last hidden states with the head's weight and bias, and the targets in the text and the image."""
        settings, tokens = self.settings, self.text_tokens(text)
        image = self._checked("image", image, settings.image_positions, settings.codebook_size)
        packing, targets = None, tokens[:, 1:]
        if settings.skip_padding:
            computed = computed_text(text.to(self.device, non_blocking=text.is_pinned()), settings.end_id)
            size = len(text) * ((room or self.room_for(text)) + settings.image_positions)
            packing = Packing(F.pad(computed, (0, settings.image_positions), value=True), size)
            targets = targets.where(computed[:, :-1], head.NOT_PREDICTED)
        tokens = torch.cat([tokens, image + settings.text_ids], dim=1)
        views = self._sequence_views(packing)
        view = views[0][0]
        embedded, head_weight = head.TiedEmbedding.apply(tokens, self.tokens.weight)
        embedded, training = view.pack(embedded), torch.is_grad_enabled()
        branches = self.branches(views, compiled=self.compiles() and training)
        if training:
            kept = 2 * self.layers_kept(len(tokens))
            hidden = stack.Reversible.apply(branches, kept, self.working_weights(), embedded, *self._stack_parameters())
        else:
            hidden = stack.run(branches, self.working_weights(), embedded)
        return (view.unpack(self.norm(hidden).to(self.dtype)), head_weight, self.tokens.bias), (targets, image)

    def _sequence_views(self, packing: Packing | None) -> list[tuple[SequenceView, SequenceView]]:
        kinds = [layer.kind for layer in self.settings.layers()]
        if self.device not in self._tables:
            with torch.inference_mode(False):  # the tables outlive this call, and training may use them next
                self._tables[self.device] = self._make_tables(set(kinds))
            if self.device.type == "cpu":
                devices.reuse_freed_memory()
        sources, attends = self._tables[self.device]
        shift = Shift(packing.neighbours(sources) if packing else sources, self.dtype)
        rotation = Rotation.by(self.angles, self.dtype)
        views = {kind: SequenceView(shift, rotation, attend, packing) for kind, attend in attends.items()}
        return [(views[kind], views[kind]) for kind in kinds]

    def _make_tables(self, kinds: set[AttentionKind]) -> tuple[Tensor, dict[AttentionKind, Attend]]:
        positions = torch.arange(self.settings.positions, device=self.device)
        attends = {}
        for kind in kinds:
            pattern = Pattern.of(kind, self.settings)
            attends[kind] = choose_attention(pattern, positions, self.dtype)
            if self.compiles() and devices.has_block_sparse_kernel(self.device, self.dtype, self.settings.dim_head):
                attends[kind] = BlockSparse(pattern, positions, uncompiled=attends[kind])
        return neighbours(self.settings, positions), attends


class _BranchVectors(nn.Module):
    """What a branch does not share: its norm's gain and bias, and the scale of its output."""

    def __init__(self, dim: int, depth: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(dim))
        self.bias = nn.Parameter(torch.zeros(dim))
        self.scale = nn.Parameter(torch.full([dim], 0.1 if depth <= 18 else 1e-5 if depth <= 24 else 1e-6))
