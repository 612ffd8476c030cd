"""The bytes that a token stands for, which may be only part of a character."""

import re

from tokenizers import Tokenizer

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
# A byte-level vocabulary writes these bytes as themselves, and the others as U+0100 onwards.
BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + number): byte for number, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}
FALLBACK = re.compile("<0x([0-9A-F]{2})>")  # SentencePiece's token for one byte


class TokenBytes:
    def __init__(self, backend: Tokenizer) -> None:
        self._backend, self._added = backend, backend.get_added_tokens_decoder()
        self._is_byte_level = "ByteLevel" in repr(backend.decoder)

    def __call__(self, token: int) -> bytes:
        name = self._backend.id_to_token(token) or ""  # an embedding may have spare rows
        if token in self._added:
            return name.encode()
        if self._is_byte_level and BYTE_OF.keys() >= set(name):
            return bytes(map(BYTE_OF.__getitem__, name))
        if byte := FALLBACK.fullmatch(name):
            return bytes.fromhex(byte[1])
        return name.replace("\u2581", " ").encode()

    def text(self, token: int) -> str:
        """As OpenAI writes a token."""
        spelling = self(token)
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)

    def is_special(self, token: int) -> bool:
        return token in self._added and self._added[token].special
