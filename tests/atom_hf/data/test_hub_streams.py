"""Reading a hub data set's rows, with `load_dataset` stood in for."""

from itertools import count
from types import SimpleNamespace

import datasets
import pytest

import atom_hf
from atom_hf.data import hub_datasets
from tests.stand_in_hub import COMMIT
from tests.support import PUBLISHED


@pytest.fixture
def endless(monkeypatch, online):
    """Rows without end. The first stream fails at its fourth row, if asked to."""
    state = SimpleNamespace(rows=0, fails=False, streamed=[])

    def rows():
        for number in count():
            if state.fails and number == 3:
                state.fails, error = False, ConnectionError("busy")
                error.response = SimpleNamespace(status_code=503)
                raise error
            state.rows += 1
            assert state.rows < 5000
            yield {"text": f"Story {number} is about a cat."}

    def load_dataset(repo, streaming=False, **unused):
        state.streamed.append(streaming)
        return datasets.IterableDataset.from_generator(rows)

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    monkeypatch.setattr(hub_datasets, "WAITS", (0,))
    return state


def test_a_preview_streams_only_the_first_rows(endless):
    data = {"path": "someone/stories", "revision": COMMIT}
    shown = atom_hf.pretrain(f"{data}", model=PUBLISHED, preview=True).sample
    assert "Story 0 is" in shown
    assert endless.streamed == [True]


def test_a_503_in_mid_stream_loses_and_repeats_no_row(endless):
    endless.fails = True
    rows = hub_datasets.hub_rows("someone/stories", streaming=True)
    texts = [str(next(rows)) for _ in range(6)]
    assert all(f"Story {number} is" in text for number, text in enumerate(texts))
    assert len(endless.streamed) == 2
