"""The torch decoder, for a server: a thread of its own can run the steps."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from transformers import PreTrainedModel

from atom_hf.modeling.decoding import Row, TorchDecoder
from atom_hf.modeling.interfaces import Request

_MPS_LOCK = threading.RLock()  # two threads on a Mac's GPU at once end the process


class BackgroundTorchDecoder(TorchDecoder):
    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(model)
        self._has_work = threading.Event()
        if model.device.type == "mps":
            self._lock = _MPS_LOCK

    def submit(self, request: Request) -> Row:
        row = super().submit(request)
        self._has_work.set()
        return row

    @contextmanager
    def in_background(self) -> Iterator[None]:
        closed = threading.Event()

        def run() -> None:
            while not closed.is_set():
                if not self.step():
                    self._has_work.wait()
                    self._has_work.clear()

        thread = threading.Thread(target=run, name="atom-hf-decoder", daemon=True)
        thread.start()
        try:
            yield
        finally:
            closed.set()
            self._has_work.set()
            thread.join()
