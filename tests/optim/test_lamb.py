import copy
import io
import os
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from torch import nn

from dalle_collab.optim import Lamb8bit
from tests.optim.reference import PlainLamb

PAPER = {"lr": 0.01, "betas": (0.9, 0.96), "weight_decay": 0.045, "max_grad_norm": 4.0}
SHAPES = [(300, 257), (256, 256), (40, 7), (33,), ()]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def random_weights(shapes=SHAPES):
    return [torch.randn(shape) for shape in shapes]


def take_steps(optimizer, steps, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for step in range(steps):
        for weight in optimizer.param_groups[0]["params"]:
            weight.grad = torch.randn(weight.shape, generator=generator) * (1 if step % 2 else 1e-3)
        optimizer.step()


def error(value, truth):
    return float((value - truth).norm() / truth.norm())


def assert_same_bits(ours, theirs):
    for one, other in [(ours.state_tensors(), theirs.state_tensors()), (list(ours.state), list(theirs.state))]:
        torch.testing.assert_close(one, other, rtol=0, atol=0)


@pytest.mark.parametrize("clamp_value", [1e4, 2.0])
def test_it_follows_the_formulas(clamp_value):
    start = [*random_weights(), torch.zeros(5, 5), torch.randn(2100, 256)]
    ours, plain = copy.deepcopy(start), copy.deepcopy(start)
    take_steps(Lamb8bit(ours, **PAPER, clamp_value=clamp_value), 6)
    take_steps(PlainLamb(plain, **PAPER, clamp_value=clamp_value), 6)
    for before, weight, expected in zip(start, ours, plain, strict=True):
        assert error(weight - before, expected - before) < (0.015 if weight.numel() >= 65_536 else 1e-4)


HEAVY_TAILS = {
    "student": lambda scales: torch.distributions.StudentT(3).sample(scales.shape),
    "cauchy": lambda scales: torch.empty_like(scales).cauchy_(),
    "lognormal": lambda scales: scales * torch.randn_like(scales),
    "both": lambda scales: scales**2 * torch.distributions.StudentT(3).sample(scales.shape),
}


@pytest.mark.parametrize("tails", HEAVY_TAILS)
def test_moments_are_at_least_as_accurate_as_bitsandbytes(tails, monkeypatch):
    monkeypatch.setitem(sys.modules, "kernels", None)  # or importing it fetches a kernel from the Hub
    bnb = pytest.importorskip("bitsandbytes")
    weights = random_weights([(256, 256)] * 3)
    ours = Lamb8bit(weights[:1], betas=(0.9, 0.96))
    theirs = bnb.optim.LAMB8bit(weights[1:2], betas=(0.9, 0.96))
    plain = PlainLamb(weights[2:], lr=1e-3, betas=(0.9, 0.96))
    scales = torch.randn(256, 256).exp()
    for _ in range(40):
        gradient = HEAVY_TAILS[tails](scales)
        for weight, optimizer in zip(weights, (ours, theirs, plain), strict=True):
            weight.grad = gradient.clone()
            optimizer.step()

    state = theirs.state[weights[1]]
    their_moments = [state[f"qmap{i}"][state[f"state{i}"].long()] * state[f"absmax{i}"][:, None] for i in (1, 2)]
    true_m, true_v = plain.state[weights[2]]["moments"]
    for used in (lambda m, v: m, lambda m, v: v.sqrt(), lambda m, v: m / (v.sqrt() + 1e-6)):
        truth = used(true_m, true_v)
        assert error(used(*ours.moments(weights[0])), truth) < error(used(*their_moments), truth)
    assert error(their_moments[0], true_m) < 0.1  # so its state was read correctly


def test_tiny_second_moments_beside_huge_ones_do_not_blow_up():
    weight = torch.ones(256, 256)
    optimizer = Lamb8bit([weight], betas=(0.9, 0.96), eps=0)
    scales = 10 ** torch.empty(256, 256).uniform_(-20, 3)
    for _ in range(20):
        weight.grad = scales * torch.randn(256, 256)
        optimizer.step()
        m, v = optimizer.moments(weight)
        assert (m.abs() / v.sqrt()).max() < 5  # exact moments reach 1.27; a v of zero would give infinity


def test_elements_without_gradient_stay_and_dead_moments_fade():
    weight = torch.ones(256, 256)
    optimizer = Lamb8bit([weight], betas=(0.5, 0.5))
    weight.grad = torch.randn(256, 256) * (torch.arange(256) % 2)
    optimizer.step()
    assert (weight[:, ::2] == 1).all() and (weight[:, 1::2] != 1).float().mean() > 0.99
    weight.grad.zero_()
    for _ in range(200):
        optimizer.step()
    m, v = optimizer.moments(weight)
    assert not m.any() and v.min() >= torch.finfo().tiny and weight.isfinite().all()


def test_it_trains_as_well_as_full_precision():
    inputs = torch.randn(2048, 256) * torch.randn(256).exp()
    labels = (inputs @ torch.randn(256, 16) + 20 * torch.randn(2048, 16)).argmax(1)
    start = nn.Sequential(nn.Linear(256, 256), nn.LayerNorm(256), nn.GELU(), nn.Linear(256, 16))
    losses = []
    for kind in (Lamb8bit, PlainLamb):
        model = copy.deepcopy(start)
        optimizer = kind(model.parameters(), **PAPER)
        for step in range(80):
            rows = slice(step % 16 * 128, (step % 16 + 1) * 128)
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs[rows]), labels[rows]).backward()
            optimizer.step()
        losses.append(nn.functional.cross_entropy(model(inputs), labels).item())
    assert losses[0] == pytest.approx(losses[1], rel=0.01) and losses[0] < 2


@pytest.mark.parametrize("route", ["state_dict", "state_tensors", "deepcopy"])
def test_state_travels_bit_for_bit(route):
    source = Lamb8bit(random_weights(), **PAPER)
    take_steps(source, 3)
    target = Lamb8bit([weight.clone() for weight in source.state], **PAPER)
    live = target.state_tensors()
    if route == "state_dict":
        torch.save(source.state_dict(), file := io.BytesIO())
        target.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        assert all(now is before for now, before in zip(target.state_tensors(), live, strict=True))
    elif route == "state_tensors":
        sent = safetensors.torch.save({str(index): tensor for index, tensor in enumerate(source.state_tensors())})
        for index, tensor in safetensors.torch.load(sent).items():
            live[int(index)].copy_(tensor)
    else:
        target = copy.deepcopy(source)
    assert_same_bits(source, target)
    for optimizer in (source, target):
        take_steps(optimizer, 2, seed=1)
    assert_same_bits(source, target)


def test_views_of_a_flat_buffer_step_like_separate_tensors():
    separate = random_weights()
    flat = torch.cat([weight.flatten() for weight in separate])
    views = [part.view(shape) for part, shape in zip(flat.split([w.numel() for w in separate]), SHAPES, strict=True)]
    optimizers, version = [Lamb8bit(separate, **PAPER), Lamb8bit(views, **PAPER)], flat._version
    for optimizer in optimizers:
        take_steps(optimizer, 2)
    assert_same_bits(*optimizers)
    assert flat._version > version  # which is how a model notices


@pytest.mark.parametrize("value", [float("nan"), float("inf"), 1e30])
def test_a_wild_gradient_is_skipped_or_clipped_and_left_as_it_is(value):
    weights = random_weights()
    optimizer = Lamb8bit(weights, **PAPER)
    take_steps(optimizer, 1)
    weights[0].grad[0, 0] = value
    gradients, before = [weight.grad.clone() for weight in weights], copy.deepcopy(optimizer)
    optimizer.step()
    torch.testing.assert_close([weight.grad for weight in weights], gradients, rtol=0, atol=0, equal_nan=True)
    if value == 1e30:
        assert optimizer.moments(weights[0])[0][0, 0] == pytest.approx(0.4, rel=0.01)
    else:
        assert_same_bits(optimizer, before)


def test_groups_schedules_and_frozen_parameters():
    moving, still, frozen = weights = random_weights([(8, 8)] * 3)
    start = copy.deepcopy(weights)
    optimizer = Lamb8bit([{"params": [moving, frozen]}, {"params": [still], "lr": 0.0}], lr=0.1)
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5)
    moving.grad, still.grad = torch.randn(8, 8).T, torch.randn(8, 8)
    assert optimizer.step(lambda: 7) == 7
    assert [error(*pair) for pair in zip(weights, start, strict=True)] == pytest.approx([0.05, 0, 0], abs=1e-6)
    assert torch.equal((start[0] - moving).sign(), moving.grad.sign())


def test_misuse_is_refused():
    with pytest.raises(ValueError, match="float32"):
        Lamb8bit([torch.zeros(2, dtype=torch.float16)])
    with pytest.raises(ValueError, match="betas"):
        Lamb8bit([torch.zeros(2)], betas=(0.9, 1.0))
    with pytest.raises(ValueError, match="same parameters"):
        Lamb8bit([torch.zeros(2)]).load_state_dict(Lamb8bit([torch.zeros(3)]).state_dict())


DIGESTS = """
import hashlib, numpy, torch
from dalle_collab.optim import Lamb8bit

for threads in (1, 2):
    random = numpy.random.default_rng(0)
    def draw(shape):
        mantissas = random.random(shape, numpy.float32) - numpy.float32(0.5)
        return torch.from_numpy(numpy.ldexp(mantissas, random.integers(-24, 2, shape)))
    weights = [draw(shape) for shape in [(1100, 1001), (256, 256), (300, 7), (33,)]]
    optimizer = Lamb8bit(weights, lr=0.01, betas=(0.9, 0.96), weight_decay=0.045, max_grad_norm=4, threads=threads)
    for _ in range(4):
        for weight in weights:
            weight.grad = draw(weight.shape)
        optimizer.step()
    print(hashlib.sha256(b"".join(t.numpy().tobytes() for t in weights + optimizer.state_tensors())).hexdigest()[:16])
"""


@pytest.mark.parametrize("target", [{}, {"NUMBA_CPU_NAME": "generic"}], ids=["native", "generic"])
def test_bits_are_the_same_on_every_cpu_and_thread_count(target):
    """The digest is pinned, so each machine that runs this is compared with all the others."""
    output = subprocess.check_output([sys.executable, "-c", DIGESTS], env=os.environ | target, text=True)
    assert output.split() == ["c07b5043456ec585"] * 2
