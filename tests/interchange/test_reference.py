"""Against two small checkpoints that the original code wrote, and the figures that it computed from them."""

import json
from pathlib import Path

import pytest
import torch

import dalle_collab
from dalle_collab.cli.main import main
from dalle_collab.config.model import ModelSettings
from dalle_collab.interchange import layout
from dalle_collab.model.rotary import initial_angles

REFERENCE = Path(__file__).parent / "reference"
OLD, NEW = REFERENCE / "layout-2021/model_state.pt", REFERENCE / "layout-1.6.6/dalle.pt"
FLAGS = {OLD: ["--heads", "2", "--codebook_size", "50"], NEW: []}


def run_import(file, out, *flags):
    return main("dalle-collab import", [str(file), "--out", str(out), *flags])


@pytest.mark.parametrize("kept", [0, 6])
@pytest.mark.parametrize("file", [OLD, NEW], ids=["2021", "1.6.6"])
def test_loss_logits_and_gradients_match(file, kept, tmp_path):
    expected = json.loads((file.parent / "expected.json").read_text())
    assert run_import(file, tmp_path / "out", *FLAGS[file]) == 0
    model = dalle_collab.load_model(tmp_path / "out").configure("cpu", "fp32", kept)
    batch = torch.tensor(expected["text"]), torch.tensor(expected["image"])

    logits = model.logits(*batch)[1][:, -1]
    torch.testing.assert_close(logits, torch.tensor(expected["last_image_logits"]), atol=1e-4, rtol=0)
    loss = model(*batch)
    assert loss.item() == pytest.approx(expected["loss"], abs=1e-4)
    loss.backward()
    ours = dict(layout.names(model.settings))
    norms = {ours[layout.current_name(name)]: norm for name, norm in expected["grad_norms"].items()}
    assert {name: p.grad.norm().item() for name, p in model.named_parameters()} == pytest.approx(norms, abs=1e-4)
    for parameter in model.parameters():
        parameter.data -= expected["loss_after_sgd_step"]["lr"] * parameter.grad
    assert model(*batch).item() == pytest.approx(expected["loss_after_sgd_step"]["loss"], abs=1e-4)


def test_the_2021_settings_are_inferred(tmp_path):
    run_import(OLD, tmp_path / "out", *FLAGS[OLD])
    model = dalle_collab.load_model(tmp_path / "out")
    sizes = {"text_seq_length": 12, "vocab_size": 100, "grid_size": 8, "codebook_size": 50}
    assert model.settings == ModelSettings(depth=6, dim=32, heads=2, dim_head=24, **sizes)
    torch.testing.assert_close(model.angles, initial_angles(model.settings))


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("stable", True),
        ("sandwich_norm", True),
        ("reversible", False),
        ("rotary_emb", False),
        ("shift_tokens", False),
        ("share_input_output_emb", False),
        ("loss_img_weight", 1),
        ("ff_dropout", 0.1),
        ("attn_types", ("full", "sparse")),
        ("novelty", 1),
    ],
)
def test_an_unsupported_option_is_refused_by_name(option, value, tmp_path, capsys):
    saved = torch.load(NEW)
    saved["hparams"][option] = value
    torch.save(saved, tmp_path / "in.pt")
    assert run_import(tmp_path / "in.pt", tmp_path / "out") == 2
    assert f"the option {option}" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (lambda: torch.load(OLD), [], "--heads"),
        (lambda: torch.load(OLD), ["--heads", "2"], "--codebook_size"),
        (lambda: torch.load(OLD) | {"model.extra": torch.ones(1)}, FLAGS[OLD], "no place for extra"),
        (lambda: torch.load(OLD) | {"model.text_emb.linear.bias": torch.ones(162)}, FLAGS[OLD], "should be shared"),
        (lambda: torch.load(OLD) | {"model.to_logits.0.bias": torch.ones(3)}, FLAGS[OLD], "do not fit"),
        (lambda: torch.load(OLD) | {"model.to_logits.0.bias": "text"}, FLAGS[OLD], "cannot import"),
        (lambda: torch.load(NEW)["weights"], FLAGS[OLD], "--conv_window"),
        (lambda: torch.load(NEW), ["--heads", "3"], "2 heads"),
        (lambda: [1, 2], [], "not a checkpoint"),
    ],
)
def test_what_cannot_be_imported_gets_one_message(content, flags, message, tmp_path, capsys):
    torch.save(content(), tmp_path / "in.pt")
    assert run_import(tmp_path / "in.pt", tmp_path / "out", *flags) == 2
    assert message in capsys.readouterr().err


def test_pickled_code_is_not_run(tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    torch.save(torch.load(NEW) | {"scheduler_state": Touch()}, tmp_path / "in.pt")
    run_import(tmp_path / "in.pt", tmp_path / "out")
    assert not (tmp_path / "touched").exists()
