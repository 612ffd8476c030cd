"""The `Trainer`, with packed batches, token-weighted validation and folders that load alone."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader
from transformers import (
    LlamaForCausalLM,
    Trainer,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)
from transformers.trainer import TRAINING_ARGS_NAME

from atom_hf import hardware
from atom_hf.modeling.errors import AtomError
from atom_hf.packed.batch import IGNORED
from atom_hf.packed.collator import collate
from atom_hf.training.data.augmentation import Epochs
from atom_hf.training.data.batches import StepSampler
from atom_hf.training.forward import TrainingForward
from atom_hf.training.muon import Muon
from atom_hf.training.plan import Plan
from atom_hf.training.shortcuts import GrowLayers, SampleVocabulary

Batch = dict[str, torch.Tensor]


class AtomTrainer(Trainer):
    optimizer: torch.optim.Optimizer
    control: TrainerControl

    def __init__(self, plan: Plan, save_extras: Callable[[Path], None], **trainer: Any) -> None:
        # The tokenizer is kept from the Trainer, which would copy its pad id into the config.
        super().__init__(**trainer, data_collator=collate)
        self.plan, self.save_extras = plan, save_extras
        self.model.config.use_cache = True  # the Trainer turns it off, and would save it so
        self.tokens_seen = 0
        self.layer_parameters = self.model.num_parameters(exclude_embeddings=True)
        self.validated: dict[str, float] = {}
        self.validated_at = -1  # the step
        self.label_smoother = None  # it needs every logit, so `TrainingForward` does its work

    def get_train_dataloader(self) -> DataLoader[Any]:
        args = self.args
        seed = args.seed if args.data_seed is None else args.data_seed
        sampler = StepSampler(
            sequences=len(self.train_dataset),
            batch_size=self.plan.batch_size,
            steps_per_epoch=self.plan.steps_per_epoch,
            steps=self.plan.steps,
            accumulation=args.gradient_accumulation_steps,
            processes=args.world_size,
            process=args.process_index,
            seed=seed,
        )
        self.add_callback(_SetSamplerEpoch(sampler))
        return DataLoader(
            Epochs(self.train_dataset, seed, self.plan.config.input_noise or 0),
            batch_sampler=sampler,
            collate_fn=partial(collate, loss_weight=self.plan.config.word_weight or 1),
            num_workers=args.dataloader_num_workers,
            prefetch_factor=args.dataloader_prefetch_factor,
            generator=torch.Generator(),  # or each epoch would draw from dropout's stream
        )

    def get_batch_samples(
        self, epoch_iterator: Iterator[Batch], num_batches: int, device: torch.device
    ) -> tuple[list[Batch], torch.Tensor]:
        """Leaves the count of targets on the host: a copy would wait for the last step to end."""
        if self.args.world_size == 1:
            device = torch.device("cpu")
        return super().get_batch_samples(epoch_iterator, num_batches, device)

    def _prepare_inputs(self, inputs: Batch) -> Batch:
        return inputs  # the packed pass lays them out on the host

    def floating_point_ops(self, inputs: Batch) -> int:
        return 6 * inputs["input_ids"].numel() * self.layer_parameters  # not counted at each step

    def training_step(
        self,
        model: torch.nn.Module,
        inputs: Batch,
        *rest: torch.Tensor | int | None,
    ) -> torch.Tensor:
        self.tokens_seen += inputs["input_ids"].numel() * self.args.world_size
        return super().training_step(model, inputs, *rest)

    def create_optimizer(self, *model: torch.nn.Module) -> torch.optim.Optimizer:
        if self.plan.config.optimizer != "muon" or self.optimizer is not None:
            return super().create_optimizer(*model)
        args = self.args
        named = [item for item in self.model.named_parameters() if item[1].requires_grad]
        matrices = [weight for name, weight in named if name.endswith("proj.weight")]
        embeddings = [weight for name, weight in named if "embed" in name or "lm_head" in name]
        norm_weights = [weight for _, weight in named if weight.ndim == 1]
        rate = self.plan.config.embedding_learning_rate or args.learning_rate
        self.optimizer = Muon(
            [
                {"params": matrices, "muon": True, "momentum": args.adam_beta1},
                {"params": embeddings, "lr": rate},
                {"params": norm_weights, "weight_decay": 0.0},
            ],
            dtype=torch.bfloat16 if args.bf16 else torch.float32,
            lr=args.learning_rate,
            weight_decay=args.weight_decay,
            betas=(args.adam_beta1, args.adam_beta2),
            eps=args.adam_epsilon,
            fused=True,
        )
        return self.optimizer

    def evaluate(self, *unused: object, **also_unused: object) -> dict[str, float]:
        metrics = self.validate()
        self.validated, self.validated_at = dict(metrics), self.state.global_step
        self.log(dict(metrics))
        self.control = self.callback_handler.on_evaluate(
            self.args, self.state, self.control, metrics
        )
        return metrics

    @torch.no_grad()
    def validate(self) -> dict[str, float]:
        """The mean loss per trained token, which no batch size or process count changes."""
        args, corpus = self.args, self.eval_dataset
        chosen = corpus.spread(self.plan.eval_tokens)
        steps = math.ceil(len(chosen) / (args.per_device_eval_batch_size * args.world_size))
        batches = np.array_split(chosen, steps * args.world_size)
        total = torch.zeros(2, dtype=torch.float64)
        self.model.eval()
        for indices in batches[args.process_index :: args.world_size]:
            batch = collate([corpus[index] for index in indices])
            with self.accelerator.autocast():
                loss = self.model(**batch, num_items_in_batch=1)["loss"]
            total += torch.tensor([loss.item(), (batch["labels"] != IGNORED).sum().item()])
        if args.world_size > 1:
            total = self.accelerator.reduce(total.to(args.device), "sum")
        summed, tokens = total.tolist()
        if not math.isfinite(summed):
            raise AtomError("The validation loss is not finite. Lower --learning_rate.")
        return {"eval_loss": summed / tokens, "eval_tokens": int(tokens)}

    def validation_targets(self) -> list[int]:
        corpus = self.eval_dataset
        chosen = corpus.spread(self.plan.eval_tokens)
        labels = collate([corpus[index] for index in chosen])["labels"]
        return labels[labels != IGNORED].tolist()

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        super().save_model(output_dir, _internal_call)
        if self.args.should_save:
            folder = Path(output_dir or self.args.output_dir)
            # A pickle that nothing reads, and that would hold --hub_token.
            (folder / TRAINING_ARGS_NAME).unlink(missing_ok=True)
            self.save_extras(folder)


@contextmanager
def packed_forward(llama: LlamaForCausalLM, trainer: AtomTrainer) -> Iterator[None]:
    """Puts the training pass where accelerate, DDP and peft all find it."""
    plan, config, corpus = trainer.plan, trainer.plan.config, trainer.train_dataset
    # A CUDA graph can capture neither DDP's hooks nor a pass that changes from step to step.
    is_fixed = hardware.processes() == 1 and not (config.grow_layers or config.sampled_softmax)
    forward = TrainingForward(llama, plan.compiled, plan.recompute, plan.compiled and is_fixed)
    forward.smoothing = config.label_smoothing_factor or 0.0
    if config.grow_layers:
        trainer.add_callback(GrowLayers(forward, corpus.tokens / plan.steps_per_epoch))
    if config.sampled_softmax:
        trainer.add_callback(SampleVocabulary(forward, corpus, config.sampled_softmax))
    llama.forward = forward
    try:
        yield
    finally:
        del llama.forward


class _SetSamplerEpoch(TrainerCallback):
    def __init__(self, sampler: StepSampler) -> None:
        self.sampler = sampler

    def on_epoch_begin(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        **unused: object,
    ) -> None:
        self.sampler.epoch = state.global_step // self.sampler.steps_per_epoch
