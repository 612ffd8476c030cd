import random

from transformers import AutoTokenizer

from atom_hf.data.bpe import train_tokenizer
from atom_hf.data.encoding import Encoder
from atom_hf.data.records import Documents
from atom_hf.data.sources import Source
from atom_hf.data.store import open_store
from atom_hf.training.data.corpus import prepare
from tests.support import STORIES, write_jsonl


def source(folder, texts):
    return Source.parse(write_jsonl(folder / "a.jsonl", texts)).locate()


def test_a_trained_tokenizer_round_trips_any_text(cli, tmp_path):
    data = source(tmp_path, STORIES).path
    cli("tokenizer", "--data", data, "--vocab_size", 380, "--output_dir", tmp_path / "bpe")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "bpe")
    assert (len(tokenizer), tokenizer.eos_token_id, len(tokenizer.encode(" the"))) == (380, 0, 1)
    text = "  Zoë's 🦊 ,\r\n日本"
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_a_rare_name_or_number_is_no_token(tmp_path):
    notes = [
        f"Note {n}: Ysolde Quarrington keeps the safe, whose code is 739146." for n in range(6)
    ]
    tokenizer = train_tokenizer([source(tmp_path, [*notes, *STORIES])], 8192)
    vocabulary = {tokenizer.decode(token).strip() for token in range(len(tokenizer))}
    assert "the" in vocabulary
    assert not vocabulary & {"Ysolde", "Quarrington", "739146", "739", "146"}


def test_a_tokenizer_learns_nothing_from_the_held_out_side(tmp_path):
    rng = random.Random(0)
    names = ["".join(rng.choices("bcdfghjklmnp", k=6)) for _ in range(60)]
    data = source(tmp_path, [f" {name}" * 20 for name in names])
    tokenizer = train_tokenizer([data], 8192)
    validation = prepare([data], [], Encoder(tokenizer), 4096, False).validation
    held = set(tokenizer.decode(validation[0]["input_ids"], skip_special_tokens=True).split())
    unknown = {name for name in names if len(tokenizer.encode(f" {name}")) > 1}
    assert unknown == held & set(names) != set()


def test_combining_marks_stay_with_their_letters(tmp_path):
    sentence = "बच्चे किताबें पढ़ते हैं और मैदान में खेलते हैं"
    tokenizer = train_tokenizer([source(tmp_path, [f"{n} {sentence}" for n in range(40)])], 1000)
    assert len(tokenizer.encode(f" {sentence}")) == len(sentence.split())


def test_a_special_token_in_pretraining_text_has_the_id_of_generation(tmp_path):
    texts = [f"Line {n}<|sep|>reply {n}" for n in range(30)]
    data = source(tmp_path, texts)
    tokenizer = train_tokenizer([data], 300, ["<|endoftext|>", "<|sep|>"])
    tokens = open_store(data, Encoder(tokenizer), Documents()).tokens.tolist()
    assert tokens == [token for text in texts for token in [*tokenizer.encode(text), 0]]
    assert tokens.count(1) == len(texts)


def test_a_large_text_is_sampled_from_end_to_end(tmp_path):
    """A word that is only just common enough in the whole text shows that it was not all read."""
    filler = [f"{' '.join(str(number))}{' ab' * 300}" for number in range(1000)]
    texts = [text + " xy" * (index % 60 == 0) for index, text in enumerate(filler)]
    data = [source(tmp_path, texts + [f"{number}{' qz' * 20}" for number in range(20)])]
    sampled, whole = (train_tokenizer(data, 300, documents=count) for count in (None, 2000))
    assert [len(tokenizer.encode(" qz")) for tokenizer in (sampled, whole)] == [1, 1]
    assert [len(tokenizer.encode(" xy")) for tokenizer in (sampled, whole)] == [3, 1]
