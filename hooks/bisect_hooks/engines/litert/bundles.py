"""What a model file holds, told by its content: a bare .tflite, MediaPipe's .task, or a .litertlm."""

from __future__ import annotations

import json
import mmap
import struct
import zipfile
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf import empty_pb2, unknown_fields
from google.protobuf.message import DecodeError

from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.files import require_no_lfs_pointer
from bisect_hooks.engines.litert.flatbuffer import DAMAGE, damaged
from bisect_hooks.text import from_json_text, from_sentencepiece
from bisect_hooks.text.tokenizer import TextTokenizer

MAX_TOKENIZER_BYTES = 256 << 20  # Gemma's, the largest in use, has 33 MB
_TASK_MODEL, _EMBEDDER = "TF_LITE_PREFILL_DECODE", "TF_LITE_EMBEDDER"
# Fields of MediaPipe's LlmParameters. Its current releases no longer ship the message's class.
_START_ID, _STOPS, _START, _NORMALIZATIONS, _TEMPLATE, _ROLE_TEMPLATES = 4, 5, 6, 7, 8, 17


@dataclass(frozen=True)
class Bundle:
    model: memoryview
    tokenizer: TextTokenizer | None = None
    stop_ids: tuple[int, ...] | None = None
    embedder: memoryview | None = None  # a model of its own, where the main one takes embeddings


def open_bundle(path: Path) -> Bundle:
    data = mapped(path)
    try:
        if data[4:8] == b"TFL3":
            return Bundle(data)
        if data[:8] == b"LITERTLM":
            return _litertlm(data)
        if b"PK\3\4" in bytes(data[:8]):  # MediaPipe puts zero bytes first, to align the model
            return _task(path, data)
    except (*DAMAGE, zipfile.BadZipFile, zlib.error, DecodeError, EOFError, OSError):
        raise damaged(path.name) from None
    require_no_lfs_pointer(path, bytes(data[:32]))
    raise Refusal(
        f"{path.name} is not a .tflite, .task or .litertlm file. Check the path, or download it again."
    )


def mapped(path: Path) -> memoryview:
    if not path.is_file():
        raise Refusal(f"{path} is not a file. This engine runs a converted model, not a checkpoint's folder.")
    with path.open("rb") as file:
        return memoryview(
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b""
        )


def fields(message: bytes) -> dict[int, list[Any]]:
    """A protobuf message's values by field number, without its class."""
    found: dict[int, list[Any]] = {}
    for field in unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(message)):
        found.setdefault(field.field_number, []).append(field.data)
    return found


def mediapipe_tokenizer(
    vocabulary: bytes, parameters: bytes
) -> tuple[TextTokenizer | None, tuple[int, ...] | None]:
    """With its stop tokens."""
    own = fields(parameters)
    if _NORMALIZATIONS in own:
        # Bytes are spelt as GPT-2 does, inside sentencepiece: the other side's ids are used.
        return None, None
    start = own[_START][0].decode() if _START in own else own.get(_START_ID, [None])[0]

    def texts(message: bytes, *numbers: int) -> list[str]:
        return [fields(message).get(number, [b""])[0].decode() for number in numbers]

    first, *around = texts(own.get(_TEMPLATE, [b""])[0], 1, 2, 3)
    template = _template({"user": around}, first) if _TEMPLATE in own else None
    if _ROLE_TEMPLATES in own:
        roles = fields(own[_ROLE_TEMPLATES][0])
        affixes = [texts(roles.get(number, [b""])[0], 2, 3) for number in (1, 2, 3)]
        template = _template(dict(zip(("user", "assistant", "system"), affixes)), first)
    tokenizer = from_sentencepiece(vocabulary, start, template)
    return tokenizer, _stop_ids(tokenizer, (stop.decode() for stop in own.get(_STOPS, ())))


def _task(path: Path, data: memoryview) -> Bundle:
    with zipfile.ZipFile(path) as archive:
        if not {_TASK_MODEL, "TOKENIZER_MODEL", "METADATA"} <= set(archive.namelist()):
            raise Refusal(
                f"{path.name} is an archive with no language model in it. Give MediaPipe's LLM bundle."
            )
        if any(
            entry.compress_type != zipfile.ZIP_STORED or entry.flag_bits & 1 for entry in archive.infolist()
        ):
            raise Refusal(
                f"{path.name} is compressed, which MediaPipe cannot read either. Make it with its bundler."
            )
        model = _member(data, archive.getinfo(_TASK_MODEL))
        embedder = _member(data, archive.getinfo(_EMBEDDER)) if _EMBEDDER in archive.namelist() else None
        text = mediapipe_tokenizer(archive.read("TOKENIZER_MODEL"), archive.read("METADATA"))
    return Bundle(model, *text, embedder)


def _member(data: memoryview, entry: zipfile.ZipInfo) -> memoryview:
    start = entry.header_offset + 30 + sum(struct.unpack_from("<HH", data, entry.header_offset + 26))
    return _part(data, start, start + entry.file_size)


def _litertlm(data: memoryview) -> Bundle:
    try:
        from litert_lm_builder import litertlm_core as layout
        from litert_lm_builder import litertlm_header_schema_py_generated as schema
        from litert_lm_builder.litertlm_peek import get_model_type
        from litert_lm_builder.runtime.proto.llm_metadata_pb2 import LlmMetadata
    except ImportError:
        raise Refusal(
            "A .litertlm is read with its makers' library. Run `pip install litert-lm-builder`."
        ) from None
    (end,) = struct.unpack_from("<Q", data, layout.HEADER_END_LOCATION_BYTE_OFFSET)
    header = schema.LiteRTLMMetaData.GetRootAs(_part(data, layout.HEADER_BEGIN_BYTE_OFFSET, end), 0)
    index, kinds, parts = header.SectionMetadata(), schema.AnySectionDataType, {}
    embedder = None
    for section in map(index.Objects, range(index.ObjectsLength())):
        part = _part(data, section.BeginOffset(), section.EndOffset())
        role = (get_model_type(section) or _TASK_MODEL).upper()
        if role == _TASK_MODEL:
            parts[section.DataType()] = part
        elif role == _EMBEDDER and section.DataType() == kinds.TFLiteModel:
            embedder = part
    if kinds.TFLiteModel not in parts:
        raise Refusal("The bundle has no model with prefill and decode signatures. Give a language model's.")

    metadata = LlmMetadata.FromString(bytes(parts.get(kinds.LlmMetadataProto, b"")))
    start, *stops = (
        token.token_ids.ids[0] if len(token.token_ids.ids) == 1 else token.token_str or None
        for token in (metadata.start_token, *metadata.stop_tokens)
    )
    template, roles = metadata.jinja_prompt_template or None, metadata.prompt_templates
    if template is None and metadata.HasField("prompt_templates"):
        named = {"user": roles.user, "assistant": roles.model, "system": roles.system}
        template = _template({role: (own.prefix, own.suffix) for role, own in named.items()})
    if kinds.SP_Tokenizer in parts:
        tokenizer = from_sentencepiece(bytes(parts[kinds.SP_Tokenizer]), start, template)
    elif kinds.HF_Tokenizer_Zlib in parts:
        text = zlib.decompressobj().decompress(parts[kinds.HF_Tokenizer_Zlib][8:], MAX_TOKENIZER_BYTES)
        tokenizer = from_json_text(text, start, template)
    else:
        return Bundle(parts[kinds.TFLiteModel], embedder=embedder)
    return Bundle(parts[kinds.TFLiteModel], tokenizer, _stop_ids(tokenizer, stops), embedder)


def _part(data: memoryview, start: int, end: int) -> memoryview:
    if not start <= end <= len(data):
        raise ValueError("past the end of the file")
    return data[start:end]


def _stop_ids(tokenizer: TextTokenizer, stops: Iterable[int | str | None]) -> tuple[int, ...] | None:
    """Those that are one token. The exporter also lists each with punctuation before it."""
    ids = (tokenizer.vocabulary.id(stop) if isinstance(stop, str) else stop for stop in stops)
    return tuple(dict.fromkeys(id for id in ids if id is not None)) or None


def _template(affixes: Mapping[str, Sequence[str]], first: str = "") -> str:
    """A chat template from the text before and after each role's turn."""
    return (
        f"{{% set around = {json.dumps(affixes, ensure_ascii=False)} %}}"
        f"{{{{ bos_token }}}}{{{{ {json.dumps(first, ensure_ascii=False)} }}}}"
        "{% for message in messages %}{{ around.get(message.role, ['', '']) | join(message.content) }}{% endfor %}"
        "{{ around.get('assistant', [''])[0] }}"
    )
