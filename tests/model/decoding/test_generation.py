import pytest
import torch

from dalle_collab.model.decoding import on_cpu
from dalle_collab.model.decoding.decoder import Decoder
from dalle_collab.model.decoding.sampling import Sampler
from dalle_collab.util.errors import UserError
from tests.model.tiny import PATTERNS, batch_for, tiny_model


@torch.no_grad()
def cached_logits(model, text, image):
    decoder = Decoder(model, text)
    steps = [decoder.logits.clone()]
    for codes in image.T[:-1]:
        decoder.advance(codes)
        steps.append(decoder.logits.clone())
    return torch.stack(steps, dim=1)


@pytest.fixture(params=["the CPU's kernels", "torch"])
def either_way(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setattr(on_cpu, "suits", lambda device, dtype: False)


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("grid", [1, 2, 3, 7, 12])  # 12 is long enough for banded attention
@pytest.mark.parametrize(("kind", "window"), PATTERNS)
def test_cached_decoding_gives_the_logits_of_the_full_pass(kind, window, grid):
    model = tiny_model(depth=2, attention_kinds=[kind], final_attention=None, conv_window=window, grid_size=grid)
    text, image = batch_for(model.settings)
    torch.testing.assert_close(cached_logits(model, text, image), model.logits(text, image)[1], atol=1e-5, rtol=0)


@pytest.mark.usefixtures("either_way")
def test_decoding_in_bf16_is_about_as_near_to_fp32_as_the_full_pass_is():
    model = tiny_model()
    text, image = batch_for(model.settings, 3)
    exact = model.logits(text, image)[1]
    model.configure("cpu", "bf16")
    assert (cached_logits(model, text, image) - exact).norm() < 2 * (model.logits(text, image)[1] - exact).norm()


def test_a_cpu_without_bf16_reads_8_bit_weights_unless_fp32_is_asked_for(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    model = tiny_model()
    text, image = batch_for(model.settings, 3)
    exact = model.logits(text, image)[1]
    asked, chosen = (cached_logits(model.configure("cpu", how), text, image) for how in ("fp32", "auto"))
    assert (asked - exact).norm() < 1e-5 * exact.norm() < (chosen - exact).norm() < 0.02 * exact.norm()


def test_decoding_leaves_torchs_threads_as_they_were():
    model, threads = tiny_model(grid_size=2), torch.get_num_threads()
    model.generate(batch_for(model.settings)[0])
    assert torch.get_num_threads() == threads


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize(("rows", "prompts"), [([0, 0, 0, 0], 1), ([0, 0, 1, 1], 2), ([0, 0, 0, 1], 4)])
def test_samples_share_their_prompts_keys(rows, prompts):
    model = tiny_model(grid_size=3)
    text, image = batch_for(model.settings, 4)
    text = text[rows]
    torch.testing.assert_close(cached_logits(model, text, image), model.logits(text, image)[1], atol=1e-5, rtol=0)
    assert len(Decoder(model, text).views[0][0].text_keys) == prompts


def test_each_cache_holds_only_what_its_kind_can_still_see():
    model = tiny_model(depth=3, grid_size=8)
    views = Decoder(model, batch_for(model.settings)[0]).views
    assert [attending.keys.shape[2] for attending, _ in views] == [8, 7 * 8 + 1, 2 * 8 + 3]


def test_greedy_codes_are_the_full_passs_likeliest():
    model = tiny_model(grid_size=4)
    text, _ = batch_for(model.settings)
    codes = model.generate(text, temperature=0)
    assert torch.equal(codes, model.logits(text, codes)[1].argmax(-1))
    assert torch.equal(codes, model.generate(text, top_k=1))


@pytest.mark.parametrize(("options", "scale"), [({}, 3), ({"guidance": 1}, 1), ({"guidance": 0}, 0)])
def test_guidance_extrapolates_from_the_empty_caption_at_the_models_own_scale_by_default(options, scale):
    model = tiny_model(grid_size=4, caption_dropout=0.1, guidance=3, end_id=7)
    text, _ = batch_for(model.settings)
    codes = model.generate(text, temperature=0, **options)
    prompted, empty = (model.logits(ids, codes)[1] for ids in (text, torch.full_like(text, 7)))
    assert torch.equal(codes, (empty + scale * (prompted - empty)).argmax(-1))


def test_a_negative_prompt_takes_the_empty_captions_place_in_any_model():
    model = tiny_model(grid_size=4)
    text, _ = batch_for(model.settings, 3)
    codes = model.generate(text[:2], temperature=0, guidance=4, negative_prompt=text[2:])
    prompted, negative = (model.logits(ids, codes)[1] for ids in (text[:2], text[[2, 2]]))
    assert torch.equal(codes, (negative + 4 * (prompted - negative)).argmax(-1))


def test_a_prefix_is_kept_and_the_rest_follows_from_it():
    model = tiny_model(grid_size=4)
    text, image = batch_for(model.settings)
    codes = model.generate(text, temperature=0, prefix=image[:1, :8])
    assert torch.equal(codes[:, :8], image[[0, 0], :8])
    assert torch.equal(codes[:, 8:], model.logits(text, codes)[1].argmax(-1)[:, 8:])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"guidance": 2}, "without caption_dropout"),
        ({"guidance": torch.nan}, "from 0 to"),
        ({"negative_prompt": torch.ones(1, 5).long()}, "no effect"),
        ({"guidance": 2, "negative_prompt": torch.ones(3, 5).long()}, "the negative one"),
        ({"prefix": torch.ones(3, 5).long()}, "one row"),
        ({"prefix": torch.ones(1, 37).long()}, "prefix must be"),
    ],
)
def test_guidance_and_prefixes_that_cannot_work_are_refused(options, message):
    model = tiny_model()
    with pytest.raises(UserError, match=message):
        model.generate(batch_for(model.settings)[0], **options)


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [1, 4, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"top_k": 2}, [0, 4, 0, 3]),
        ({"top_k": 99}, [1, 4, 2, 3]),
        ({"top_p": 0.75}, [0, 4, 2, 3]),
        ({"top_p": 1e-9}, [0, 1, 0, 0]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4, 0, 3]),
    ],
)
def test_sampling_follows_the_filtered_distribution(options, weights):
    noise = torch.arange(1000) / 1000
    codes = Sampler(**options)(torch.tensor([0.1, 0.4, 0.2, 0.3]).log().expand(1000, 4), noise)
    shares, expected = codes.bincount(minlength=4) / 1000, torch.tensor(weights) / sum(weights)
    torch.testing.assert_close(shares, expected, atol=2e-3, rtol=0)
    assert torch.equal(shares == 0, expected == 0)


@pytest.mark.parametrize("options", [{"temperature": -1}, {"temperature": torch.nan}, {"top_k": -1}, {"top_p": 0}])
def test_bad_sampling_options_are_refused(options):
    with pytest.raises(UserError):
        Sampler(**options)


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_cuda_graph_replays_give_the_logits_of_the_full_pass(compiled):
    model = tiny_model().configure("cuda", "fp32", compiled=compiled)
    text, image = batch_for(model.settings)
    torch.testing.assert_close(cached_logits(model, text, image), model.logits(text, image)[1], atol=1e-4, rtol=0)
