"""Tokens that hold only part of a character."""

from __future__ import annotations

import re

# A byte-level vocabulary writes a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = [byte for byte in range(0x100) if byte not in _PRINTABLE]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(0x100 + n): byte for n, byte in enumerate(_OTHERS)}


def escaped(token: str) -> str:
    r"""As in ` \xe4\xbb`. Decoded, such tokens are all U+FFFD, and as the vocabulary has them they look garbled."""
    if fallback := re.fullmatch(r"<0x([0-9A-F]{2})>", token):
        data = bytes.fromhex(fallback[1])
    elif set(token) <= _BYTE_OF.keys():
        data = bytes(map(_BYTE_OF.__getitem__, token))
    else:
        return token
    return data.decode(errors="backslashreplace")
