import shutil
import zipfile

from atom_hf.formats.configs import BUNDLED_FOLDER
from tests.support import ROOT, python


def test_the_wheel_has_one_import_name_and_all_the_data(tmp_path):
    skipped = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__")
    source = shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=skipped)
    python("-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, source)
    names = set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
    expected = {
        f"atom_hf/{file.relative_to(source)}".replace("atom_hf/atom_hf/", "atom_hf/")
        for part in ("atom_hf", "modeling", "training")
        for file in (source / part).rglob("*")
        if file.is_file()
    }
    assert {name for name in names if ".dist-info/" not in name} == expected


def test_the_bundled_model_is_small_and_carries_todays_code():
    files = [file for file in BUNDLED_FOLDER.iterdir() if file.is_file()]
    assert sum(file.stat().st_size for file in files) <= 10_000_000
    for file in (ROOT / "modeling").glob("[!_]*.py"):
        assert (BUNDLED_FOLDER / file.name).read_text() == file.read_text(), "run `make bundle`"
