"""A clone's chores, on any system: `python make.py demo`. The Makefile only calls this.

  demo    sets up .venv, fine-tunes the bundled model, reloads it and prints a story
  test    sets up the same, then runs the linters and pytest, which takes any further options
  lint    runs the linters alone
  bundle  copies modeling/ into the bundled model, since every checkpoint carries that code
  venv    makes an empty .venv

INSTALL in the environment replaces `pip install`.
"""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
IS_WINDOWS = sys.platform == "win32"
BIN = VENV / ("Scripts" if IS_WINDOWS else "bin")


def run(*words: object) -> None:
    print(*words, file=sys.stderr, flush=True)
    if status := subprocess.call([str(word) for word in words]):
        sys.exit(status)


def venv() -> None:
    if shutil.which("pip", path=BIN):
        return
    version = Path(".python-version").read_text("utf-8").strip()
    python = ["py", f"-{version}"] if IS_WINDOWS else [f"python{version}"]
    if sys.version.startswith(f"{version}."):
        python = [sys.executable]
    elif not shutil.which(python[0]):
        sys.exit(f"error: This needs Python {version}. Install it, and run make.py with it.")
    run(*python, "-m", "venv", VENV)


def install(project: str, *stamps: str) -> None:
    """Unless the first stamp is newer than the requirements."""
    venv()
    changed = max(Path(name).stat().st_mtime for name in ("pyproject.toml", "constraints.txt"))
    if (VENV / stamps[0]).exists() and (VENV / stamps[0]).stat().st_mtime >= changed:
        return
    installer = shlex.split(os.environ.get("INSTALL", "")) or [BIN / "pip", "install"]
    run(*installer, "--quiet", "--constraint", "constraints.txt", "--editable", project)
    for stamp in stamps:
        (VENV / stamp).touch()


def demo() -> None:
    install(".", "demo-ready")
    plain = ["--num_processes=1", "--num_machines=1", "--mixed_precision=no", "--dynamo_backend=no"]
    job = ["training/sft.py", "--output_dir", "runs/demo", "--overwrite"]
    run(BIN / "accelerate", "launch", *plain, *job)
    run(BIN / "python", "docs/demo.py", "runs/demo")


def lint() -> None:
    install(".[dev]", "test-ready", "demo-ready")
    run(BIN / "ruff", "check", ".")
    run(BIN / "ruff", "format", "--check", ".")
    run(BIN / "mypy")
    run(BIN / "lint-imports")


def test(*options: str) -> None:
    lint()
    # The folder is named so that pytest finds its conftest.py, which adds options, before parsing.
    run(BIN / "pytest", "-n", "2", "--dist", "worksteal", "-c", "pyproject.toml", "tests", *options)


def bundle() -> None:
    for file in Path("modeling").glob("[!_]*.py"):
        shutil.copy(file, "atom_hf/atom-mini")


def main(name: str = "", *options: str) -> None:
    os.chdir(ROOT)
    os.environ["PYTHONUTF8"] = "1"  # which the tests and the linters' output assume
    chores = {chore.__name__: chore for chore in (demo, test, lint, bundle, venv)}
    if name not in chores or (options and name != "test"):
        sys.exit(__doc__)
    chores[name](*options)


if __name__ == "__main__":
    main(*sys.argv[1:])
