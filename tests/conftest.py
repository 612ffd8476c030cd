import copy
import gc
import os
import random
import shutil
import socket
from pathlib import Path

# One thread everywhere: workers share the cores, and bit-identity needs equal thread counts.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # or a pool of processes imports torch again
os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # large pages, for the gigabytes that SmolLM2 goes through
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # or TRL reports each trainer to the hub

import pytest
import torch
from huggingface_hub import constants, hf_api
from hypothesis import HealthCheck, settings
from transformers import LlamaConfig, LlamaForCausalLM, set_seed

import atom_hf
from atom_hf.cli import main
from atom_hf.cli.console import log_to_console
from atom_hf.formats import configs, sources
from atom_hf.hub import bundle as upload_bundle
from atom_hf.prompt_formats import record_prompt_format
from atom_hf.training import harness, models, samples
from tests.stand_in_hub import TOKEN, StandInHub
from tests.support import FORMAT_1, PUBLISHED, SMOLLM2

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")
log_to_console()  # so that `capsys` also sees what the library logs


def pytest_collection_finish():
    """Or each run of the Trainer would collect garbage among all that has been imported."""
    gc.collect()
    gc.freeze()


def pytest_addoption(parser):
    parser.addoption("--real-data", type=Path, help="a folder of TinyStories samples")
    parser.addoption("--old-transformers", type=Path, help="a folder with one for each version")


@pytest.fixture(scope="session")
def real_data(request):
    return request.config.getoption("--real-data") or pytest.skip("needs --real-data FOLDER")


@pytest.fixture(params=["4.57.", "5.0.", "5.5.", "installed"])
def any_transformers(request):
    """How the version's number starts, and the environment of a process that imports it."""
    if request.param == "installed":
        return "5.", {}
    if not (folder := request.config.getoption("--old-transformers")):
        pytest.skip("needs --old-transformers FOLDER")
    return request.param, {"PYTHONPATH": str(folder.resolve() / request.param.rstrip("."))}


@pytest.fixture(scope="session", autouse=True)
def private_caches(tmp_path_factory):
    os.environ["ATOM_HF_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["HF_MODULES_CACHE"] = str(tmp_path_factory.mktemp("modules"))


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    """So that what a test draws depends neither on chance nor on the tests before it."""
    set_seed(0)
    monkeypatch.setattr("atom_hf.stories.writing.SystemRandom", lambda: random)


@pytest.fixture(autouse=True)
def brief_endings(request, monkeypatch):
    """A small run spends most of its time on its curve, its sample and waiting for the disk.

    A test that asks for `whole_endings` gets them as they are.
    """
    if "whole_endings" in request.fixturenames:
        return
    monkeypatch.setattr(
        harness, "draw_curve", lambda history, file: file.write_text(curve(history))
    )
    monkeypatch.setattr(harness, "sample", lambda inputs, tokens: samples.sample(inputs, 3))
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def curve(history):
    return str([entry.get("loss") for entry in history])


@pytest.fixture
def whole_endings():
    """Switches `brief_endings` off."""


@pytest.fixture(scope="session")
def mini_folder(tmp_path_factory):
    """A story model of 4 layers that, unlike the bundled one, never changes. With today's code."""
    folder = tmp_path_factory.mktemp("models") / "mini"
    model, tokenizer = atom_hf.load(FORMAT_1 / "adapter" / "base", dtype=torch.bfloat16)
    record_prompt_format(tokenizer, "story", tokenizer.chat_template)
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def mini(mini_folder):
    return atom_hf.load(mini_folder)


@pytest.fixture
def bundle(monkeypatch):
    """Has a folder stand in for the bundled model, in this process."""

    def replace(folder):
        for module in (sources, configs, upload_bundle, models):
            monkeypatch.setattr(module, "BUNDLED_FOLDER", folder)

    return replace


@pytest.fixture
def mini_by_default(bundle, mini_folder):
    bundle(mini_folder)


@pytest.fixture(scope="session")
def smollm2(real_data):
    """Downloaded, so it is used only along with the real data."""
    return atom_hf.load(SMOLLM2)


@pytest.fixture(scope="session")
def tiny():
    """A trained model with a context of 64 and a byte-level vocabulary of 384."""
    return atom_hf.load(PUBLISHED)


@pytest.fixture(scope="session")
def as_stock():
    """Copies a model into transformers' own class, whose `generate` is a reference for ours."""

    def convert(model):
        config = model.config.to_dict()
        config = {key: config[key] for key in config.keys() - {"model_type", "auto_map"}}
        stock = LlamaForCausalLM(LlamaConfig(**config)).eval()
        stock.load_state_dict(model.state_dict())
        stock.generation_config = copy.deepcopy(model.generation_config)
        return stock

    return convert


@pytest.fixture
def published(tmp_path):
    return Path(shutil.copytree(PUBLISHED, tmp_path / "published"))


@pytest.fixture
def standard(tmp_path, tiny):
    for part in tiny:
        part.save_pretrained(tmp_path / "standard")
    return tmp_path / "standard"


@pytest.fixture
def cli(capsys):
    """Runs `atom-hf` in this process and returns what it printed."""

    def run(*words):
        capsys.readouterr()
        main([str(word) for word in words])
        return capsys.readouterr()

    return run


@pytest.fixture
def refusal(cli):
    """Runs a command that must fail cleanly, and returns its message."""

    def run(*words):
        with pytest.raises(SystemExit) as stop:
            cli(*words)
        assert str(stop.value.code).startswith("error: ")
        return stop.value.code

    return run


@pytest.fixture
def hub(tmp_path):
    with StandInHub(tmp_path / "hub-home") as server:
        yield server


@pytest.fixture
def online(hub, monkeypatch):
    """Points this process's hub client at the stand-in. Any other host fails the test unasked."""
    strays, resolve = [], socket.getaddrinfo

    def resolve_loopback(host, *rest, **options):
        if host not in ("127.0.0.1", "localhost"):
            strays.append(host)
            raise socket.gaierror(f"{host} is not the stand-in")
        return resolve(host, *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback)
    monkeypatch.setattr(hf_api.api, "endpoint", hub.address)  # behind the module-level functions
    monkeypatch.setattr(constants, "ENDPOINT", hub.address)
    files = constants.HUGGINGFACE_CO_URL_TEMPLATE
    files = hub.address + files[files.index("/{repo_id}") :]
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(hub.home / "cache"))
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    yield hub
    assert not strays
