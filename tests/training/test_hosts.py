"""Two torchrun launchers with their own working folders and caches, as on two machines."""

import gc
import os
import shutil
import signal
import socket
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.distributed import run as torchrun
from transformers import Trainer

from atom_hf import hardware
from atom_hf.training import cost, progress, sft
from tests.support import (
    PUBLISHED,
    STORIES,
    free_port,
    logged,
    pairs,
    posix_only,
    record_of,
    weights,
    write_jsonl,
)
from tests.training.faulty_run import FORK_SERVER
from tests.training.test_processes import assert_agree

FORK_SERVER.set_forkserver_preload(["atom_hf.training.harness", "atom_hf.cli.train", __name__])
pytestmark = posix_only
SFT = ("sft", "--model", "model", "--data", "pairs.jsonl", "--batch_size", 4, "--bf16", "false")


@pytest.fixture
def hosts(tmp_path):
    folders = tmp_path / "first", tmp_path / "second"
    for folder in folders:
        shutil.copytree(PUBLISHED, folder / "model")
        write_jsonl(folder / "pairs.jsonl", pairs())
    return folders


def launch(hosts, *command, second=(), changes=(None, None)):
    """Returns what each host wrote to standard error. `second` is more flags for that one."""
    port, launchers = free_port(), []
    for rank, (folder, change) in enumerate(zip(hosts, changes, strict=True)):
        task, *flags = *command, "--threads", 1, "--output_dir", "run", *(second if rank else ())
        words = (
            *("--nnodes", 2, "--node_rank", rank, "--master_addr", "127.0.0.1"),
            # Forked, so that no process spends longer on its imports than on the run.
            *("--master_port", port, "--start_method", "fork", "--run_path"),
            *(Path(sft.__file__).with_name(f"{task}.py"), *flags),
        )
        launchers.append(FORK_SERVER.Process(target=_host, args=(folder, words, change)))
        launchers[-1].start()
    for launcher in launchers:
        launcher.join(120)
    hung = [launcher for launcher in launchers if launcher.is_alive()]
    for launcher in hung:
        launcher.terminate()
    errors = [(folder / "stderr").read_text() for folder in hosts]
    assert not hung, errors
    return errors


def _host(folder, words, change):
    gc.freeze()  # or each collection would copy all the pages that the fork shares
    os.chdir(folder)
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ.update(ATOM_HF_CACHE=str(folder / "cache"), GLOO_SOCKET_IFNAME=loopback)
    os.dup2(os.open("stderr", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    if change:
        change()
    torchrun.main(list(map(str, words)))


def signal_in_step(step, number):
    clip = Trainer._clip_grad_norm

    def patched(self, *arguments):
        if self.state.global_step == step - 1:
            signal.raise_signal(number)
        return clip(self, *arguments)

    Trainer._clip_grad_norm = patched


def run_at(speed):
    """Of the plan's measurement, of the clock, and the memory for a micro-batch."""
    readings = iter(range(10**6))
    cost._operations_per_second = lambda config: 1e9 * speed
    progress.Clock.elapsed = lambda clock: 2 * next(readings) / speed
    hardware.micro_batch_tokens = lambda device, shape: 64 * speed


def pretend_a_gpu():
    hardware.device_type = lambda use_cpu=None: "cuda"


def test_two_hosts_stop_resume_and_match_one_process(cli, hosts, monkeypatch):
    for folder in hosts:  # training on capitals makes validation worse, so an early step is best
        capitals = [row | {"completion": row["completion"][:24].upper()} for row in pairs(9)]
        write_jsonl(folder / "pairs.jsonl", capitals)
        write_jsonl(folder / "other.jsonl", pairs()[9:])
    command = (*SFT, "--eval_data", "other.jsonl", "--eval_steps", 2)
    command += ("--max_steps", 7, "--save_steps", 7)
    stop = partial(signal_in_step, 5, signal.SIGTERM)
    assert "Saved step 5." in launch(hosts, *command, changes=(None, stop))[0]
    assert (hosts[0] / "run" / "checkpoint-5" / "rng_state_1.pth").exists()
    first, second = launch(hosts, *command)
    assert "Resuming from step 5." in first and "Keeping the weights of step 4" in first
    assert not second
    assert record_of(hosts[0] / "run")["hardware"]["processes"] == 2
    assert not (hosts[1] / "run").exists()
    assert all(list((folder / "cache").glob("tokens-*/")) for folder in hosts)
    monkeypatch.chdir(hosts[0])
    cli(*command, "--output_dir", "alone")
    assert_agree(hosts[0] / "run", hosts[0] / "alone")
    last = (weights(hosts[0] / run / "checkpoint-7") for run in ("run", "alone"))
    torch.testing.assert_close(*last, atol=1e-5, rtol=0)


def test_hosts_of_unlike_speed_follow_one_plan_which_one_process_repeats(cli, hosts, monkeypatch):
    for folder in hosts:  # enough text for the faster host to want a larger shape
        write_jsonl(folder / "text.jsonl", [{"text": text} for text in STORIES * 4])
    command = ("pretrain", "--data", "text.jsonl", "--time", "30s", "--bf16", "false")
    command += ("--sequence_length", 32, "--batch_size", 8, "--eval_tokens", 100)
    first, _ = launch(hosts, *command, changes=(partial(run_at, 1), partial(run_at, 10**5)))
    assert "Saved the model" in first
    assert "2 layers of width 96" in first and 3 < len(logged(hosts[0] / "run")) < 15
    monkeypatch.chdir(hosts[0])
    cli("pretrain", "--recipe", "run/recipe.yaml", "--output_dir", "alone")
    assert_agree(hosts[0] / "run", hosts[0] / "alone")


@pytest.mark.parametrize(
    ("flags", "change", "message"),
    [
        (("--eval_steps", 3), None, "--eval_steps is None in process 0 and 3.0 in process 1"),
        ((), "other data", "disagree: data source 1 is"),
        ((), "no data", "pairs.jsonl does not exist"),
        ((), pretend_a_gpu, "the device is cpu in process 0 and cuda in process 1"),
    ],
)
def test_both_hosts_say_what_is_wrong(hosts, flags, change, message):
    if change == "other data":
        write_jsonl(hosts[1] / "pairs.jsonl", pairs()[::-1])
    elif change == "no data":
        (hosts[1] / "pairs.jsonl").unlink()
    errors = launch(hosts, *SFT, second=flags, changes=(None, change if callable(change) else None))
    assert all(message in text for text in errors), errors
    assert not (hosts[0] / "run" / "run.json").exists()


def test_a_host_that_dies_is_missed_at_once(hosts):
    first, _ = launch(hosts, *SFT, changes=(None, partial(signal_in_step, 2, signal.SIGKILL)))
    assert "error: Lost contact with another process" in first


def test_a_host_whose_command_is_mistyped_is_waited_for_only_so_long(hosts):
    first, second = launch(hosts, *SFT, "--ddp_timeout", 1, second=("--max_step", 2))
    assert "did not join up" in first and "Did you mean --max_steps" in second
