"""What the processes of one run must have in common, or they would hang or train a wrong model."""

import dataclasses
import hashlib
from importlib.metadata import version

from atom_hf import hardware
from atom_hf.files import digest
from atom_hf.training import hosts
from atom_hf.training.config import TrainingConfig
from atom_hf.training.inputs import Inputs
from atom_hf.training.plan import Plan

# Each machine may have these somewhere else, so their content is compared instead.
PLACES = ("model", "shape", "tokenizer", "data", "eval_data", "tokenizer_data")
PER_PROCESS = {"output_dir", "threads", "device", "local_rank", "hub_token", "from_recipe"}


def require_same_settings(config: TrainingConfig) -> None:
    settings = config.model_dump(exclude=PER_PROCESS, exclude_none=True)
    settings |= {name: "given" for name in PLACES if name in settings}
    facts = {f"--{name}": value for name, value in settings.items()}
    facts |= {name: version(name) for name in ("atom-hf", "transformers")}
    hosts.require_same(facts, "Give each machine the same versions and flags.")


def require_same_inputs(inputs: Inputs) -> None:
    if hardware.processes() == 1:
        return
    start, data = inputs.start, inputs.data
    config = start.model.config.to_dict() | {"_name_or_path": None}
    facts = {"the starting model": digest(start.fingerprint, config)[:8]}
    for number, item in enumerate(data.reports, 1):
        tokens = f"{item['fingerprint'][:8]} ({item['counts']['tokens']:,} tokens)"
        facts[f"data source {number}"] = tokens
    mend = "Give each machine the same files."
    hosts.require_same(facts, mend)
    # The same files are split otherwise if a model's trained_on.npz differs.
    held_out = hashlib.sha256(data.validation.records.tobytes()).hexdigest()[:8]
    hosts.require_same({"the validation split": held_out}, mend)


def common_plan(plan: Plan) -> Plan:
    """The first process's, since a plan follows the machine's speed, memory and instructions.
    Only compiling is left to each, as it needs tools that one may lack."""
    return dataclasses.replace(hosts.from_first(lambda: plan), compiled=plan.compiled)
