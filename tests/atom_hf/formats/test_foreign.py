import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import atom_hf
from atom_hf import AtomError
from atom_hf.training.shapes import PRESETS
from tests.atom_hf.formats.layouts import LAYOUTS, save_as
from tests.support import forked_python

HORIZON_LIKE = LAYOUTS["horizon-like"]


@torch.no_grad()
def gap(model, other):
    ids = torch.arange(100, 140)[None]
    return (model(ids).logits - other(ids).logits).abs().max()


@pytest.fixture
def foreign(mini, tmp_path):
    return save_as(HORIZON_LIKE, *mini, tmp_path / "foreign")


def edit(folder, change):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def configure(folder, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["mini", "smollm2"])
def test_trained_weights_in_a_foreign_layout_give_the_same_logits(request, tmp_path, name, layout):
    model, tokenizer = request.getfixturevalue(name)
    folder = save_as(LAYOUTS[layout], model, tokenizer, tmp_path / "foreign")
    assert gap(atom_hf.load(folder)[0], model) < 1e-4
    (folder / "model.safetensors").unlink()  # half a gigabyte


def test_trained_weights_in_the_horizon_shape_are_read_in_every_layout(mini, tmp_path):
    # The small model, filled out with zeros. The norms make up for the greater width.
    model, tokenizer = (
        atom_hf.AtomForCausalLM(atom_hf.AtomConfig(**PRESETS["horizon"].model_dump())),
        mini[1],
    )
    trained = dict(mini[0].named_parameters())
    for name, weight in model.requires_grad_(False).named_parameters():
        weight.zero_()
        if (small := trained.get(name)) is not None:
            scale = (256 / 320) ** 0.5 if small.ndim == 1 else 1
            weight[tuple(map(slice, small.shape))] = small.detach() * scale
    for index, layout in enumerate(LAYOUTS.values()):
        folder = save_as(layout, model, tokenizer, tmp_path / str(index))
        assert gap(atom_hf.load(folder)[0], model) < 1e-4


def test_a_config_that_claims_to_be_a_llama_keeps_its_end_tokens(mini, foreign):
    configure(foreign, model_type="llama", hidden_size=256, eos_token_id=[0, 7])
    model = atom_hf.load(foreign)[0]
    assert (gap(model, mini[0]) < 1e-4, model.generation_config.eos_token_id) == (True, [0, 7])


def test_it_says_what_it_decided_and_assumed(foreign, capsys):
    configure(foreign, norm_eps=None)
    atom_hf.AtomForCausalLM.from_pretrained(foreign)
    said = capsys.readouterr().err
    assert "decided rope=half, gate=first, qkv=stacked" in said
    assert "assumed rms_norm_eps=1e-06," in said


def test_scrambled_weights_are_refused(foreign):
    torch.manual_seed(0)
    edit(
        foreign,
        lambda t: t.update({k: v[torch.randperm(len(v))] for k, v in t.items() if "blocks" in k}),
    )
    with pytest.raises(AtomError, match="under no reading"):
        atom_hf.load(foreign)


def test_a_tie_between_readings_is_refused_until_an_option_settles_it(cli, refusal, mini, tmp_path):
    model, folder = mini[0], save_as(HORIZON_LIKE, *mini, tmp_path / "foreign")
    configure(folder, max_seq_len=3)  # too short a passage to tell
    assert "--rope half|interleaved" in refusal("convert", folder, tmp_path / "out")
    cli(
        "convert", folder, tmp_path / "out", "--rope", "half", "--gate", "first", "--qkv", "stacked"
    )
    assert gap(atom_hf.load(tmp_path / "out")[0], model) < 1e-4


@pytest.mark.parametrize(
    "name",
    [
        "blocks.0.attn.qkv.bias",
        "blocks.1.norm1.bias",
        "pos_emb.weight",
        "blocks.2.attn.q_norm.weight",
    ],
)
def test_a_tensor_that_no_llama_has_is_refused_by_name(foreign, name):
    edit(foreign, lambda tensors: tensors.update({name: torch.zeros(256)}))
    with pytest.raises(AtomError, match=f"extra tensor {name}"):
        atom_hf.load(foreign)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"n_heads": None}, "num_attention_heads"),
        ({"activation": "gelu"}, "activation cannot be 'gelu'"),
        ({"n_layers": 5}, "missing tensor blocks.4"),
        ({"model_type": "gemma"}, "is a gemma model"),
        ({"sliding_window": 256}, "sets sliding_window"),
        ({"rope_scaling": 2.0}, "scales RoPE"),
        ({"rope_scaling": {"type": "linear"}}, "scales RoPE"),
    ],
)
def test_a_config_that_does_not_describe_a_llama_is_refused(foreign, changes, message):
    configure(foreign, **changes)
    with pytest.raises(AtomError, match=message):
        atom_hf.load(foreign)


def test_horizons_special_tokens_and_its_cards_call_work_after_converting(cli, foreign, tmp_path):
    text = (foreign / "tokenizer.json").read_text().replace("<|endoftext|>", "<eos>")
    tokenizer = json.loads(text)
    for index, name in enumerate(("<pad>", "<bos>", "<unk>"), 200):  # in place of unused bytes
        vocabulary = tokenizer["model"]["vocab"]
        del vocabulary[next(token for token in vocabulary if vocabulary[token] == index)]
        vocabulary[name] = index
        tokenizer["added_tokens"].append(
            tokenizer["added_tokens"][0] | {"id": index, "content": name}
        )
    (foreign / "tokenizer.json").write_text(json.dumps(tokenizer))
    cli("convert", foreign, tmp_path / "out")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out", trust_remote_code=True)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out", trust_remote_code=True)
    roles = [getattr(tokenizer, f"{role}_token_id") for role in ("eos", "pad", "bos", "unk")]
    assert roles == [0, 200, 201, 202]
    output = model.generate_text(
        tokenizer,
        prompt="The history of artificial intelligence",
        max_new_tokens=60,
        temperature=0.75,
        top_k=40,
        top_p=0.9,
        repetition_penalty=1.18,
    )
    assert len(output.split()) > 6


THEIR_CODE = """
import pathlib, torch
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
pathlib.Path({marker!r}).touch()

class Config(PreTrainedConfig):
    model_type = "horizon"

class Model(PreTrainedModel):
    config_class = Config

    @classmethod
    def from_pretrained(cls, *unused, **options):
        return AutoModelForCausalLM.from_pretrained({truth!r}, dtype=torch.float32)
"""


def test_the_sources_own_code_runs_only_when_trusted_and_must_agree(
    cli, foreign, mini_folder, tmp_path
):
    marker, truth = tmp_path / "ran", str(mini_folder)
    (foreign / "theirs.py").write_text(THEIR_CODE.format(marker=str(marker), truth=truth))
    configure(
        foreign, auto_map={"AutoConfig": "theirs.Config", "AutoModelForCausalLM": "theirs.Model"}
    )
    cli("convert", foreign, tmp_path / "plain")
    assert not marker.exists()
    script = (
        (
            "import sys; from atom_hf.cli import main\n"
            "main([*sys.argv[1:], 'right']); main([*sys.argv[1:], 'wrong', '--rope_theta', '7000'])"
        )
        .replace("'right'", repr(str(tmp_path / "right")))
        .replace("'wrong'", repr(str(tmp_path / "wrong")))
    )
    said = forked_python(
        "-c", script, "convert", "--trust_remote_code", foreign, check=False
    ).stderr
    assert "gives the same logits" in said
    assert "gives other logits" in said
    assert [(tmp_path / name).exists() for name in ("right", "wrong")] == [True, False]
