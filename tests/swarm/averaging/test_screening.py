import numpy as np
import pytest

from dalle_collab.swarm.averaging.reducer import mean_loss
from dalle_collab.swarm.averaging.screening import Sender, overstated, screen


def gradients(samples, seed, noise=5.0):
    random = np.random.default_rng(seed)
    return random.normal(size=2000) + noise * random.normal(size=(len(samples), 2000)) / np.sqrt(samples)[:, None]


def rejected(rows, samples, invites=None, robust=True, ages=None):
    invites, ages = invites or range(len(rows)), ages or [0] * len(rows)
    senders = [Sender(str(invite), *facts) for invite, *facts in zip(invites, samples, ages, strict=True)]
    with np.errstate(invalid="ignore"):
        return set(screen(rows @ rows.T, senders, robust))


@pytest.mark.parametrize("noise", [0.1, 5.0, 500.0])
def test_healthy_trainers_of_any_size_all_count(noise):
    for seed in range(50):
        random = np.random.default_rng(seed)
        samples = 2 ** random.integers(0, 11, size=random.integers(1, 12))
        assert rejected(gradients(samples, seed, noise), samples) == set()


@pytest.mark.parametrize("factor", [np.nan, np.inf, 1e6, -1, 0])
def test_three_spoilt_gradients_of_eight_are_left_out(factor):
    samples = [32] * 8
    rows = gradients(samples, 0)
    rows[:3] *= factor
    assert rejected(rows, samples) == {0, 1, 2}


def test_noise_and_inflated_counts_are_left_out():
    rows = gradients([32] * 8, 0)
    assert rejected(rows, [320] * 3 + [32] * 5) == {0, 1, 2}
    rows[:3] = np.random.default_rng(1).normal(scale=rows.std(), size=(3, 2000))
    assert rejected(rows, [32] * 8) == {0, 1, 2}


def test_local_changes_that_are_too_straight_for_their_steps_count_as_the_usual_ones():
    steps = np.array([16] * 5 + [160, 16, 16])
    rows = gradients(steps, 0, noise=20.0)

    def found(samples):
        return overstated(rows @ rows.T, [Sender(str(n), count, 0) for n, count in enumerate(samples)], memory=19)

    assert found(steps) == {}
    assert found([*steps[:6], 160, 64]) == {6: 16, 7: 16}
    rows[6] *= 0.7  # early in a run, healthy lengths differ this much
    assert found([*steps[:6], 160, 16]) == {6: 16}


def test_many_identities_of_one_invite_have_one_vote():
    rows = gradients([32] * 7, 0)
    rows[2:] *= -1
    assert rejected(rows, [32] * 7, invites="abccccc") == {2, 3, 4, 5, 6}


def test_a_gradient_of_older_weights_may_point_another_way():
    rows = gradients([32] * 4, 0)
    rows[0] *= -1
    assert rejected(rows, [32] * 4, ages=[2, 0, 0, 0]) == set()


def test_with_two_trainers_or_plain_averaging_only_what_is_not_finite_is_left_out():
    rows = gradients([32] * 4, 0) * np.array([[1], [1e6], [1], [np.nan]])
    assert rejected(rows[:2], [32] * 2) == set()
    assert rejected(rows, [32] * 4, robust=False) == {3}


def test_an_implausible_loss_is_ignored():
    assert mean_loss([(2.0, 1), (3.0, 3), (9000.0, 100)]) == 2.75


@pytest.mark.parametrize(("usual_steps", "is_left_out"), [(2, False), (40, True)])
def test_ten_times_the_local_steps_need_show_less_noise_only_once_they_outlast_the_momentum(usual_steps, is_left_out):
    changes = np.random.default_rng(0).normal(size=(4, 2000))
    senders = [Sender(str(number), usual_steps * (10 if number == 0 else 1), 0) for number in range(4)]
    assert list(screen(changes @ changes.T, senders, robust=True, memory=19)) == [0] * is_left_out
