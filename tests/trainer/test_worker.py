import copy
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dalle_collab import device as devices
from dalle_collab.cli.main import parse
from dalle_collab.config.model import ModelSettings
from dalle_collab.data import Batch
from dalle_collab.device.memory import CONTEXT_BYTES
from dalle_collab.model import Dalle
from dalle_collab.optim.muon import Muon
from dalle_collab.replica import accumulator
from dalle_collab.replica.accumulator import INITIAL_LOSS_SCALE, GradientAccumulator
from dalle_collab.replica.layout import Layout
from dalle_collab.trainer import batch_size
from dalle_collab.trainer import worker as worker_module
from dalle_collab.trainer.worker import DeviceWorker
from dalle_collab.util.errors import Outage, UserError
from tests.support.cards import Card
from tests.trainer import tiny


def plain_gradient(batch):
    model = tiny.model()
    loss = model(batch.text, batch.image)
    loss.backward()
    layout = Layout({name: parameter.shape for name, parameter in model.named_parameters()})
    flat = torch.zeros(layout.length)
    for name, place in layout.views(flat).items():
        place.copy_(model.get_parameter(name).grad)
    return flat, loss.item()


def limit_memory(monkeypatch, fits):
    """Memory runs out at the end of the backward pass, when the gradient is already half written."""
    forward = Dalle.forward

    def limited(model, text, image):
        loss = forward(model, text, image)
        if not fits(len(text), model.kept_layers):
            loss.backward()
            raise torch.OutOfMemoryError
        return loss

    monkeypatch.setattr(Dalle, "forward", limited)


def test_uneven_micro_batches_give_the_mean_over_samples():
    worker = DeviceWorker(tiny.model(), batch_size=3)
    tiny.compute(worker, tiny.samples(7))
    assert worker.accumulator.pending_samples == 7
    mean, samples, loss = tiny.drained(worker)
    expected, expected_loss = plain_gradient(tiny.samples(7))
    assert tiny.distance(mean, expected) < 1e-5
    assert (samples, worker.accumulator.pending_samples) == (7, 0)
    assert loss == pytest.approx(expected_loss)


@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
def test_a_micro_batch_that_is_not_finite_costs_only_itself(poison, caplog):
    worker, batch = DeviceWorker(tiny.model()), tiny.samples(6)
    tiny.compute(worker, batch[:2])
    with worker.model.norm.bias.register_hook(lambda gradient: gradient + poison):
        tiny.compute(worker, tiny.samples(3, seed=1))
    tiny.compute(worker, batch[2:])
    mean, samples, loss = tiny.drained(worker)
    expected, expected_loss = plain_gradient(batch)
    assert tiny.distance(mean, expected) < 1e-5
    assert (samples, loss) == (6, pytest.approx(expected_loss))
    assert "Dropped 3 samples" in caplog.text


def test_the_fp16_loss_scale_falls_until_gradients_fit_and_is_divided_out():
    worker, batch = DeviceWorker(tiny.model("fp16"), batch_size=4), tiny.samples(4)
    worker.accumulator.restore({"loss_scale": torch.tensor(2.0**24), "good_batches": torch.tensor(5.0)})
    for _ in range(12):
        tiny.compute(worker, batch)
    mean, samples, _ = tiny.drained(worker)
    overflows = 12 - samples // 4
    assert 0 < overflows < 12
    assert worker.accumulator.state()["loss_scale"] == 2.0 ** (24 - overflows)
    assert tiny.distance(mean, plain_gradient(batch)[0]) < 0.01


def test_the_fp16_loss_scale_grows_after_enough_good_batches(monkeypatch):
    monkeypatch.setattr(accumulator, "BATCHES_BEFORE_SCALE_GROWS", 3)
    worker = DeviceWorker(tiny.model("fp16"), batch_size=4)
    for _ in range(4):
        tiny.compute(worker, tiny.samples(4))
    assert worker.accumulator.state()["loss_scale"] == INITIAL_LOSS_SCALE  # a backup holds the last hand-over's
    tiny.drained(worker)
    assert (worker.accumulator.state()["loss_scale"], worker.accumulator.state()["good_batches"]) == (
        2 * INITIAL_LOSS_SCALE,
        1,
    )


@pytest.mark.parametrize(
    ("fits", "expected"), [(lambda size, _: size <= 2, (2, 3)), (lambda size, kept: size == 1 and kept == 0, (1, 0))]
)
def test_out_of_memory_shrinks_the_batch_then_the_layers_kept_and_loses_no_sample(monkeypatch, fits, expected):
    reference, _ = plain_gradient(tiny.samples(8))
    worker = DeviceWorker(tiny.model())
    worker.settle(8)
    limit_memory(monkeypatch, fits)
    tiny.compute(worker, tiny.samples(8))
    mean, samples, _ = tiny.drained(worker)
    assert (worker.batch_size, worker.model.kept_layers) == expected
    assert samples == 8
    assert tiny.distance(mean, reference) < 1e-5


def test_too_little_memory_for_one_sample_is_a_clear_error(monkeypatch):
    limit_memory(monkeypatch, lambda *_: False)
    with pytest.raises(UserError, match="too little memory"):
        DeviceWorker(tiny.model(), batch_size=2).backward(tiny.samples(2))


def test_memory_that_another_program_borrows_is_waited_for_and_then_used_again(monkeypatch):
    worker, room = DeviceWorker(tiny.model()), [8]
    worker.settle(8)
    limit_memory(monkeypatch, lambda size, _: size <= room[0])
    tiny.compute(worker, tiny.samples(8))
    room[0] = 0
    with pytest.raises(Outage):
        tiny.compute(worker, tiny.samples(8))
    room[0] = 8
    monkeypatch.setattr(worker_module.time, "monotonic", lambda now=worker._regrow_at: now + 1)
    tiny.compute(worker, tiny.samples(8))
    assert (worker.batch_size, worker.model.kept_layers, tiny.drained(worker)[1]) == (8, 3, 16)


@pytest.mark.parametrize(("gigabytes", "expected"), [(4, 16), (24, 64), (80, 128)])
def test_a_lone_runs_micro_batch_grows_with_the_card(gigabytes, expected, monkeypatch):
    card = Card(total=gigabytes * 1e9, free=gigabytes * 1e9).install(monkeypatch)
    with torch.device("meta"):
        model = Dalle(ModelSettings(depth=16, dim=512, heads=8, text_seq_length=64, grid_size=16))
    model.precision = "bf16"
    monkeypatch.setattr(Dalle, "device", card.device)
    assert batch_size.repeatable_batch_size(model, largest=1024) == expected


def test_a_peer_meets_two_sizes_of_batch_and_of_caption_before_it_joins(monkeypatch):
    worker, shapes = DeviceWorker(Dalle(tiny.SHAPE.model_copy(update={"skip_padding": True}))), []
    worker.settle(8)
    monkeypatch.setattr(worker.model, "compiles", lambda: True)
    monkeypatch.setattr(
        worker, "backward", lambda batch: shapes.append((len(batch), worker.model.room_for(batch.text)))
    )
    batch_size.warm_up(worker, has_short_batches=True)
    assert shapes == [(4, 5), (8, 2)]


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [
        pytest.param(lambda size: 0.01 + size / 1e4, 64, id="always faster"),
        pytest.param(lambda size: size / (1e4 if size <= 4 else 1e3), 4, id="slower once it leaves the cache"),
        pytest.param(lambda size: size / 10, 8, id="a round would wait"),
    ],
)
def test_measuring_chooses_the_micro_batch(monkeypatch, seconds, expected):
    monkeypatch.setattr(batch_size, "_time_batch", lambda _, size: seconds(size))
    assert batch_size.measure_batch_size(DeviceWorker(tiny.model()), largest=64, longest_seconds=1) == expected


def test_measuring_stops_where_memory_ends_and_leaves_no_gradient(monkeypatch):
    limit_memory(monkeypatch, lambda size, _: size <= 2)
    worker = DeviceWorker(tiny.model())
    assert batch_size.measure_batch_size(worker, largest=64, longest_seconds=1000) <= 2
    assert all(parameter.grad is None for parameter in worker.model.parameters())


class PeakMemory(TorchDispatchMode):
    """The most bytes that tensors made under it hold at once."""

    def __init__(self):
        super().__init__()
        self.peak, self._live = 0, {}

    @property
    def held(self):
        return sum(self._live.values())

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if torch.is_tensor(leaf)):
            if id(storage) not in self._live:
                self._live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self._live.pop, id(storage))
        self.peak = max(self.peak, self.held)
        return result


def test_paper_fits_a_4_gb_card_and_a_micro_batch_never_waits_for_it(monkeypatch):
    """A meta tensor has a size and no values, so any wait for a value raises. Fully reversible, the layers after the
    first five add only their vectors."""
    monkeypatch.setattr(GradientAccumulator, "_current_state", lambda _: {})
    with PeakMemory() as memory:
        with torch.device("meta"):
            model = Dalle(ModelSettings(depth=5)).configure("cpu", "fp16", kept_layers=0, compiled=False)
        worker = DeviceWorker(model.to("meta"))
        tiny.compute(worker, Batch(torch.ones(1, 256).long(), torch.ones(1, 1024).long(), torch.zeros(1)))
    print(f"peak: {memory.peak / 1e9:.2f} GB")
    weights, context_and_slack = 4 * 125_894_244, 2**30
    assert 2.5 * weights < memory.peak < 4 * 2**30 - context_and_slack


def test_small_with_local_steps_fits_a_4_gb_card(monkeypatch):
    """With as many layers kept as the model chooses, and captions that have no padding to skip."""
    run, room = parse("dalle-train", ["--config", "small"]).shared, int(4e9) - CONTEXT_BYTES
    monkeypatch.setattr(GradientAccumulator, "_current_state", lambda _: {})
    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", lambda *_: torch.ones(()))
    with PeakMemory() as memory:
        monkeypatch.setattr(devices, "spare_memory", lambda _: int(0.85 * (room - memory.held)))
        with torch.device("meta"):
            model = Dalle(run.model).configure("cpu", "fp16", compiled=False)
        worker, optimizer = DeviceWorker(model.to("meta"), is_stepped=True), Muon(model, run.optimizer)
        worker.settle(size := batch_size.repeatable_batch_size(model, run.optimizer.local_batch_size))
        tiny.compute(worker, Batch(torch.full([size, 64], 2), torch.ones(size, 256).long(), torch.zeros(size)))
        for name, parameter in model.named_parameters():
            parameter.grad = worker.accumulator.gradients[name]
        optimizer.step()
    print(f"peak: {memory.peak / 1e9:.2f} GB, at {size} samples with {model.kept_layers} layers kept")
    assert 3 * 4 * sum(parameter.numel() for parameter in model.parameters()) < memory.peak < room


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp16", "auto"])
def test_a_micro_batch_never_waits_for_a_real_gpu(precision):
    worker = DeviceWorker(tiny.model(precision, kept_layers=1, device="cuda"), batch_size=4)
    tiny.compute(worker, tiny.samples(4))
    torch.cuda.set_sync_debug_mode("error")
    try:
        tiny.compute(worker, tiny.samples(4))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert tiny.distance(tiny.drained(worker)[0], plain_gradient(tiny.samples(4))[0]) < 0.05


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp16", "auto"])
def test_replayed_passes_give_the_gradient_of_each_new_batch(precision):
    shape = tiny.SHAPE.model_copy(update={"skip_padding": True})
    torch.manual_seed(0)
    reference = DeviceWorker(model := Dalle(shape), batch_size=4, is_stepped=True)
    worker = DeviceWorker(copy.deepcopy(model).configure("cuda", precision), is_stepped=True)
    worker.settle(4)
    for seed, size in enumerate([4, 4, 8, 10, 3, 4, 4]):
        batch = tiny.samples(size, seed)
        batch.text[:, seed % 4 :] = shape.end_id
        for one in (reference, worker):
            tiny.compute(one, batch)
        (expected, _, expected_loss), (found, samples, loss) = map(tiny.drained, (reference, worker))
        assert tiny.distance(found, expected) < 0.05
        assert (samples, loss) == (size, pytest.approx(expected_loss, rel=0.01))
    assert all(graph._graph for graph in worker._replayed._graphs.values())
