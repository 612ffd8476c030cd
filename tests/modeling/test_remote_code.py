import json
import shutil

from tests.support import pairs, python, write_jsonl

WITHOUT_THE_PACKAGE = """
import json, sys
sys.modules["atom_hf"] = None
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer, pipeline

texts = []
for source in sys.argv[2:]:
    tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=True)
    model = AutoModelForCausalLM.from_pretrained(source, trust_remote_code=True)
    assert type(model).__module__.startswith("transformers_modules")
    assert tokenizer.chat_template and model.generation_config.do_sample and model.config.use_cache
    texts.append(model.generate_text(tokenizer, "The dog", temperature=0, max_new_tokens=20))
    writer = pipeline("text-generation", source, trust_remote_code=True)
    texts.append(writer("The dog", do_sample=False, max_new_tokens=20)[0]["generated_text"])
    assert type(AutoModel.from_pretrained(source, trust_remote_code=True)).__name__ == "AtomModel"
model.save_pretrained(sys.argv[1])
print(json.dumps(texts))
"""


def test_saved_folders_work_alone_by_path_and_by_repo_id(cli, published, tmp_path, hub):
    data, run = write_jsonl(tmp_path / "pairs.jsonl", pairs()), tmp_path / "run"
    cli("sft", "--model", published, "--data", data, "--output_dir", run, "--max_steps", 2,
        "--save_steps", 1)  # fmt: skip
    greedy = ("The dog", "--temperature", 0, "--max_new_tokens", 20)
    final = cli("generate", *greedy, "--model", run).out[:-1]
    early = cli("generate", *greedy, "--model", run / "checkpoint-1").out[:-1]
    moved = hub.repos["someone/atom"] = run.rename(tmp_path / "moved")
    shutil.rmtree(published)

    sources = (moved, moved / "checkpoint-1", "someone/atom")
    done = python("-c", WITHOUT_THE_PACKAGE, tmp_path / "again", *sources, env=hub.env)

    assert json.loads(done.stdout) == [final, final, early, early, final, final]
    code = {file.name for file in moved.glob("*.py")}
    assert {file.name for file in (tmp_path / "again").glob("*.py")} == code
