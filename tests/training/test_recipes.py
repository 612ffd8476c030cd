import pytest
import torch
import yaml
from transformers import TrainingArguments, get_scheduler

from atom_hf import AtomConfig, hardware
from atom_hf.cli.train import parse_flags
from atom_hf.training.plan import make_plan
from atom_hf.training.recipe import RECIPES, make_config, recipe_names
from tests.support import PUBLISHED, logged, record_of


def parse_settings(task, flags):
    return make_config(task, *parse_flags(task, flags))


def planned(task, recipe, sequences, length, *flags):
    settings = parse_settings(task, ["--recipe", recipe, *flags])
    return settings, make_plan(settings, AtomConfig(), 10**7, sequences, sequences * length)


def rate_at(plan, step):
    args = plan.config.training_arguments()
    optimizer = torch.optim.SGD([torch.zeros(1)], args["learning_rate"])
    schedule = get_scheduler(
        args["lr_scheduler_type"],
        optimizer,
        args["warmup_steps"],
        plan.steps,
        args["lr_scheduler_kwargs"],
    )
    return args["learning_rate"] * schedule.lr_lambdas[0](step)


def test_atom_sft_takes_5968_steps_over_191031_examples():
    _, plan = planned("sft", "atom-sft", 191_031, 272, "--per_device_train_batch_size", "32")
    assert (plan.steps, plan.steps_per_epoch, plan.config.optimizer) == (5968, 2984, "adamw")
    assert plan.config.gradient_accumulation_steps == 2
    assert [rate_at(plan, step) for step in (25, 50, 5968)] == pytest.approx([5e-5, 1e-4, 1e-5])


def test_horizon_takes_65536_tokens_a_step_from_its_mixture():
    settings, plan = planned("pretrain", "horizon", 500_000_000 // 128, 128)
    assert plan.batch_size * settings.sequence_length == 65_536
    budgets = [source.tokens for source in settings.sources(settings.data)]
    assert [100 * tokens / 500_000_000 for tokens in budgets] == [88, 5, 6, 1]
    assert [rate_at(plan, step) for step in (200, plan.steps)] == pytest.approx([6e-4, 6e-5])


def test_a_shorter_horizon_keeps_the_mixtures_proportions():
    settings = parse_settings("pretrain", ["--recipe", "horizon", "--max_tokens", "1M"])
    budgets = [source.tokens for source in settings.sources(settings.data)]
    assert budgets == [880_000, 50_000, 60_000, 10_000]


@pytest.mark.parametrize(("room", "way"), [(1024, False), (600, True)])
def test_layers_are_recomputed_once_a_sequence_outgrows_its_room(monkeypatch, room, way):
    monkeypatch.setattr(hardware, "micro_batch_tokens", lambda *given: room)
    assert planned("pretrain", "smollm2-tinystories", 10**5, 1024)[1].recompute == way


@pytest.mark.parametrize(
    "name",
    [name for name in TrainingArguments.__dataclass_fields__ if name.endswith("_checkpointing")],
)
def test_each_name_for_checkpointing_is_heeded(name):
    assert planned("pretrain", "horizon", 10**5, 128, f"--{name}")[1].recompute


def test_smollm2_follows_its_cards_schedule():
    _, plan = planned("pretrain", "smollm2-tinystories", 99_609, 1024)
    assert (plan.steps, plan.tokens) == (24_414, 99_999_744)
    assert [rate_at(plan, step) for step in (200, 19_531, 24_414)] == [3e-4, 3e-4, 0]
    assert max(rate_at(plan, 199), rate_at(plan, 19_532)) < 3e-4
    assert rate_at(plan, 22_000) == pytest.approx(3e-4 * 2414 / 4883)


def task_of(recipe):
    values = yaml.safe_load((RECIPES / f"{recipe}.yaml").read_bytes())
    return values.get("task") or task_of(values["extends"])


@pytest.mark.parametrize("recipe", recipe_names())
def test_every_recipe_runs_small_with_another_model_data_and_budget(
    cli, commands, tmp_path, recipe
):
    task = task_of(recipe)
    start = ("--model", PUBLISHED) if "smollm2" in recipe else commands[task][1:3]
    small = (*start, *commands[task][3:5], "--max_tokens", 1200, "--output_dir", tmp_path / "run")
    cli(task, "--recipe", recipe, *small)
    assert record_of(tmp_path / "run")["finished"]
    assert max(logged(tmp_path / "run", "learning_rate")) > 0


@pytest.mark.parametrize(
    ("device", "feature", "precision"),
    [
        ("cuda", 7, "fp16"),
        ("cuda", 8, "bf16"),
        ("cpu", "avx512_bf16", "bf16"),
        ("cpu", "avx2", "fp32"),
    ],
)
def test_precision_follows_the_device(monkeypatch, device, feature, precision):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (feature, 5))
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {feature: True})
    assert hardware.choose_precision(device) == precision


def test_a_long_run_is_compiled_only_where_there_is_a_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert not planned("pretrain", "horizon", 10**6, 128)[1].compiled


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--learning_rat", "1"], "Did you mean --learning_rate?"),
        (["--recipe", "atom-stf"], "one of atom-mini, atom-mini-sft"),
        (["--recipe", "horizon"], "atom-hf pretrain"),
        (["--max_tokens", "lots"], "--max_tokens"),
        (["--max_tokens", "1M", "--max_steps", "3"], "Give one"),
        (["--shape", "mini"], "not both"),
        (["--sequence_length", "65"], "context, 64"),
        (
            ["--learning_rate", "-1"],
            "--learning_rate cannot be '-1': input should be greater than 0",
        ),
        (["--fp16", "--device", "cpu"], "fp16 needs a GPU"),
        (["--use_cpu", "--device", "cuda"], "not both"),
        (["--device", "tpu"], "--device cannot be 'tpu'"),
        (["--report_to", "wandb"], "--report_to cannot be used"),
        (["--report_to", "foo"], "--report_to cannot be used"),
        (["--lr_scheduler_kwargs", '{"speed": 1}'], "--lr_scheduler_kwargs cannot be used"),
        (["--optim", "adamw_bnb_8bit"], "--optim or its settings"),
        (["--adam_beta1", "2"], "beta"),
        (["--seed", "-1"], "--seed cannot be"),
        (["--encoding", "hex"], "--encoding hex"),
        (["--data", "{path: 5}"], "path cannot be 5"),
        (["--push_to_hub"], "not supported"),
        (["--data", "{path: a.txt, token: 5}"], "takes only"),
    ],
)
def test_mistaken_flags_are_named(refusal, commands, tmp_path, flags, message):
    assert message in refusal(*commands["sft"], "--output_dir", tmp_path / "run", *flags)


def test_a_recipe_is_checked_like_flags(refusal, tmp_path):
    recipe = tmp_path / "mine.yaml"
    recipe.write_text("extends: atom-sft\nwarmup_ratio: 0.1\n")
    assert "mine.yaml: Unknown setting --warmup_ratio" in refusal("sft", "--recipe", recipe)
    recipe.write_text("extends: mine.yaml\n")
    assert "extends itself" in refusal("sft", "--recipe", recipe)


def test_a_recorded_recipe_fits_a_shorter_run_and_another_machine(cli, commands, tmp_path):
    cli(*commands["pretrain"], "--max_steps", 20, "--output_dir", tmp_path / "run")
    recipe = tmp_path / "run" / "recipe.yaml"
    _, plan = planned("pretrain", str(recipe), 100, 32, "--max_steps", "10")
    assert plan.config.lr_scheduler_kwargs["num_decay_steps"] == 7
    assert not any(name in recipe.read_text() for name in ("bf16", "compile", "per_device"))
