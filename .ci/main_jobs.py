"""Does the main jobs at a tiny size, each as a user would: a command in a process of its own.

A run trains, is killed, resumes, chats, serves and exports to GGUF. Nothing here is particular to
a system, so .ci/wine and the GitHub workflow both run it.
"""

import json
import os
import platform
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.request import ProxyHandler, Request, build_opener

import psutil
from gguf import GGUFReader

ATOM_HF = [sys.executable, "-m", "atom_hf"]
QUESTION, ANSWER = "Où est le thé?", "Voilà → 茶"  # cp1252 has the first and not the second
STEPS = 60
PRETRAIN = (
    "pretrain --data atom-examples --hidden_size 64 --num_hidden_layers 2 --vocab_size 400 "
    f"--max_position_embeddings 64 --batch_size 4 --max_steps {STEPS} --save_steps 10 --device cpu"
).split()


def atom_hf(*words: str | Path, typed: str = "") -> tuple[str, str]:
    """Standard output and error, which must be UTF-8."""
    done = subprocess.run([*ATOM_HF, *words], input=typed.encode(), capture_output=True)
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    return done.stdout.decode(), done.stderr.decode()


@contextmanager
def until_killed(*words: str) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen([*ATOM_HF, *words], stderr=subprocess.PIPE, encoding="utf-8") as process:
        try:
            yield process
        finally:
            # On Windows, a virtual environment's python.exe starts the real one as its child.
            family = [psutil.Process(process.pid)] if process.poll() is None else []
            family += [child for parent in family for child in parent.children(recursive=True)]
            for member in family:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
            psutil.wait_procs(family)


def train_and_be_killed() -> str:
    with until_killed(*PRETRAIN, "--output_dir", "base") as run:
        while not Path("base/checkpoint-10").exists():
            assert run.poll() is None, run.communicate()[1]
            time.sleep(0.01)
    assert not Path("base/model.safetensors").exists(), "it finished before it was killed"
    return "killed after checkpoint-10"


def resume() -> str:
    _, log = atom_hf(*PRETRAIN, "--output_dir", "base")
    resumed = re.search("Resuming.*", log)
    assert resumed, log
    atom_hf(*PRETRAIN, "--output_dir", "unbroken")
    weights = [Path(run, "model.safetensors").read_bytes() for run in ("base", "unbroken")]
    assert weights[0] == weights[1], "the weights differ from an unbroken run's"
    return f"{resumed[0]} The weights equal an unbroken run's."


def fine_tune() -> str:
    """Over the unbroken run, whose files are thereby replaced."""
    turns = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}]
    row = json.dumps({"messages": turns}, ensure_ascii=False)
    Path("thé.jsonl").write_bytes(f"{row}\r\n".encode())
    Path("unbroken").rename("my chat")
    flags = ("--max_steps", "80", "--learning_rate", "1e-2", "--device", "cpu", "--overwrite")
    data = Path("thé.jsonl").absolute()
    return atom_hf("sft", "--model", "base", "--data", data, "--output_dir", "my chat", *flags)[0]


def chat() -> str:
    reply, _ = atom_hf("chat", "--model", "my chat", "--temperature", "0", typed=f"{QUESTION}\r\n")
    assert reply == f"{ANSWER}\n", reply
    return reply


def serve() -> str:
    with until_killed("serve", "--model", "my chat", "--port", "0") as server:
        log, address = "", None
        for line in server.stderr or ():
            log += line
            if address := re.search(r"http://127\S+", line):
                break
        assert address, log
        body = {"messages": [{"role": "user", "content": QUESTION}], "temperature": 0}
        request = Request(
            f"{address[0]}/chat/completions",
            json.dumps(body | {"model": "my chat"}).encode(),
            {"Content-Type": "application/json"},
        )
        with build_opener(ProxyHandler({})).open(request, timeout=120) as response:
            reply = json.load(response)["choices"][0]["message"]["content"]
    assert reply == ANSWER, reply
    return reply


def export() -> str:
    atom_hf("export", "my chat", "gguf", "--format", "gguf", "--quantize", "q8_0")
    atom_hf("export", "my chat", "llama", "--format", "llama")
    assert Path("gguf/Modelfile").exists()
    return f"{len(GGUFReader('gguf/model.gguf').tensors)} tensors in GGUF, and a Llama folder"


def check_line_ends() -> str:
    kinds = ("Modelfile", "*.jinja", "*.jsonl", "*.md", "*.yaml")
    files = [file for kind in kinds for file in Path().glob(f"*/{kind}")]
    assert not (wrong := [file for file in files if b"\r" in file.read_bytes()]), wrong
    return f"LF in {len(files)} files"


def main() -> None:
    print(platform.platform(), "with Python", platform.python_version(), flush=True)
    with TemporaryDirectory() as folder, chdir(folder):
        os.environ["ATOM_HF_CACHE"] = str(Path(folder, "cache"))
        for job in (train_and_be_killed, resume, fine_tune, chat, serve, export, check_line_ends):
            began = time.monotonic()
            outcome = job().strip()
            print(f"{job.__name__} ({time.monotonic() - began:.0f} s): {outcome!a}", flush=True)


if __name__ == "__main__":
    main()
