"""What a transformers user's processor makes of a prompt with an image, a sound or a second text."""

from __future__ import annotations

import copy
import difflib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import transformers

from bisect_hooks.core.engine import Composite, composite_of, media_of
from bisect_hooks.core.errors import Refusal, first_line
from bisect_hooks.core.processed import FED_RATE, Processed, digests_of
from bisect_hooks.core.settings import family
from bisect_hooks.core.types import Media, Request, Tokens
from bisect_hooks.media.files import image_of, sound_of
from bisect_hooks.text.auto import has_vocabulary
from bisect_hooks.text.chat import bounded

NO_TEXT = (0,)  # stands for the prompt of a model that reads none
_PARTS = {"image": ("image_processor",), "audio": ("feature_extractor", "audio_processor")}
_NOUNS = {"image": "images", "audio": "sound"}


class _NoVideo(dict):
    """Stands for the part that reads videos, which needs torchvision. A table, since a processor prints its parts."""

    num_frames = fps = None


class Processor:
    def __init__(self, path: Path, remote_code: bool) -> None:
        self._path, self._remote_code = path, remote_code
        self._fed_rate: int | None = None
        self._last: tuple[Composite, Processed] | None = None

    def encode(self, prompt: Composite) -> Tokens:
        """With its placeholders expanded. Where the model takes no text with the file, the text's bare ids."""
        return self.made(prompt).ids

    def inputs(self, request: Request, sequence: int) -> dict[str, np.ndarray]:
        """The model's further arguments for one sequence, each with a batch axis as the processor gives it.

        `input_ids` and the text's `attention_mask` are not among them. A sound's own mask is. Those that have a
        value for each token fit the request's ids, which may be another side's, or go on past the prompt.
        """
        prompt = composite_of(request, sequence)
        if prompt is None:
            return {}
        made, ids = self.made(prompt), (request.encoder_ids or request.sequences)[sequence]
        if ids == made.ids or not made.by_token:
            return dict(made.arrays)
        places = _places(made.ids, ids, self.placeholder_ids(prompt))
        return {
            key: array[:, places] if key in made.by_token else array for key, array in made.arrays.items()
        }

    def process(self, prompt: Composite, changes: Mapping[str, Any]) -> Processed:
        """As `Engine.process`."""
        kinds = list(dict.fromkeys(each["kind"] for each in prompt["media"]))
        with self._refusing("take these settings"):
            made = (self._changed(changes, kinds) if changes else self).made(prompt)
            classes = [type(self.part(kind)).__name__ for kind in kinds]
            return replace(
                made,
                digests=digests_of(made.arrays),
                placeholders=tuple(self.placeholder_ids(prompt)),
                settings=self._settings(kinds),
                maker=" ".join([*classes, transformers.__version__]),
            )

    def _settings(self, kinds: Sequence[str]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for kind in kinds:
            own = json.loads(self.part(kind).to_json_string())
            found |= {
                f"{kind}.{key}": value for key, value in own.items() if not key.endswith(("_type", "_class"))
            }
        if kinds and isinstance(self._processor, transformers.ProcessorMixin):
            found |= {
                key: value for key, value in self._processor.to_dict().items() if isinstance(value, int)
            }
        return found

    def _changed(self, changes: Mapping[str, Any], kinds: Sequence[str]) -> Processor:
        """Its parts are built anew, since they work some things out from their settings only once."""
        other = copy.copy(self)
        other._last, other._fed_rate = None, changes.get(FED_RATE)
        if of_whole := {key: value for key, value in changes.items() if "." not in key and key != FED_RATE}:
            other._processor = self._open(**of_whole)
        else:
            other._processor = copy.copy(self._processor)
        for kind in kinds:
            old = other.part(kind)
            new = type(old).from_dict(json.loads(old.to_json_string()) | family(changes, f"{kind}."))
            if old is other._processor:
                other._processor = new
            for name in _PARTS[kind]:
                if hasattr(other._processor, name):
                    setattr(other._processor, name, new)
        return other

    def made(self, prompt: Composite) -> Processed:
        if self._last is None or self._last[0] != prompt:
            media = media_of(prompt)
            with self._refusing("take this prompt"):
                made = self._with_media(prompt, media) if media else self._pair(prompt)
            self._last = prompt, made
        return self._last[1]

    def text_of(self, prompt: Composite) -> str:
        """With a mark where each file goes."""
        media = media_of(prompt)
        with self._refusing("take this prompt"):
            if prompt["messages"]:
                return self._chat(prompt)
            return self._with_placeholders(prompt["text"], media)

    def placeholder_ids(self, prompt: Composite) -> set[int]:
        """The tokens in whose place the model puts what it makes of the prompt's files."""
        kinds = {each["kind"] for each in prompt["media"]}
        tokenizer = getattr(self._processor, "tokenizer", None) if kinds else None
        if not tokenizer:
            return set()
        found = set()
        for kind in kinds:
            name = f"{kind}_token"
            # A processor's own may be the mark that it looks for in a text, and not what it puts there.
            if token := getattr(tokenizer, name, None) or getattr(self._processor, name, None):
                found.add(self._tokenizer.convert_tokens_to_ids(str(token)))
        return found

    def file_options(self) -> str:
        """The options that give the model a file which it can read."""
        kinds = [kind for kind in _PARTS if self._find_part(kind) is not None]
        return " or ".join(f"--{kind} FILE" for kind in kinds or _PARTS)

    def part(self, kind: str) -> Any:
        """The image processor, or the feature extractor for sound."""
        found = self._find_part(kind)
        if found is None:
            raise Refusal(
                f"The model in {self._path} has no processor for {_NOUNS[kind]}. Leave out --{kind}, or put "
                "its preprocessor_config.json beside it."
            )
        return found

    def _find_part(self, kind: str) -> Any:
        whole = self._processor
        if isinstance(whole, transformers.ProcessorMixin):
            return next((getattr(whole, name) for name in _PARTS[kind] if hasattr(whole, name)), None)
        return whole if hasattr(whole, "sampling_rate" if kind == "audio" else "preprocess") else None

    @cached_property
    def _processor(self) -> Any:
        if not any(self._path.glob("*processor_config.json")):
            return None
        return self._open()

    def _open(self, **settings: Any) -> Any:
        if not has_vocabulary(self._path):
            # A classifier on SigLIP's or CLIP's tower has no tokenizer, which its type's whole processor wants.
            images, _ = transformers.ImageProcessingMixin.get_image_processor_dict(self._path)
            if "image_processor_type" in images:
                return transformers.AutoImageProcessor.from_pretrained(
                    self._path, trust_remote_code=self._remote_code, **settings
                )
        opening = partial(
            transformers.AutoProcessor.from_pretrained, self._path, trust_remote_code=self._remote_code
        )
        try:
            return opening(**settings)
        except (ImportError, ValueError) as error:
            if "torchvision" not in str(error).lower():
                raise
        with patch.object(transformers.ProcessorMixin, "check_argument_for_proper_class"):
            return opening(**settings, video_processor=_NoVideo())

    @cached_property
    def _tokenizer(self) -> Any:
        if not has_vocabulary(self._path):
            raise Refusal(f"The model in {self._path} has no tokenizer, and so takes no text. Leave out -p.")
        return transformers.AutoTokenizer.from_pretrained(self._path, trust_remote_code=self._remote_code)

    def _pair(self, prompt: Composite) -> Processed:
        return _with_ids(self._tokenizer(prompt["text"], prompt["pair"], return_tensors="np"))

    def _with_media(self, prompt: Composite, media: Sequence[Media]) -> Processed:
        files = self._read(media)
        notes = tuple(self._cut_short(media, files.get("audio", ())))
        text = self.text_of(prompt)

        if not isinstance(self._processor, transformers.ProcessorMixin):
            first_argument = files.pop("images", None) or files.pop("audio")
            made = self._processor(first_argument, **files, return_tensors="np")
        else:
            start = getattr(getattr(self._processor, "tokenizer", None), "bos_token", None)
            # As transformers does it: a template may have written the start token already.
            more = {"add_special_tokens": False} if start and text.startswith(start) else {}
            made = self._processor(text=[text] if text else None, **files, **more, return_tensors="pt")
            # The text of a transcriber or a captioner comes back as what its decoder is to say.
            if "input_ids" in made and ("labels" not in made or self.placeholder_ids(prompt)):
                return replace(_with_ids(made), notes=notes)
        if len(media) > 1:  # they would be a batch, of which one answer is read
            raise Refusal(
                "This model reads one file at a time. Give each a request of its own, with --prompts."
            )
        ids = self._tokenizer(text, add_special_tokens=False)["input_ids"] if text else NO_TEXT
        return Processed(tuple(ids), _arrays(made, without=("input_ids", "labels")), notes=notes)

    def _read(self, media: Sequence[Media]) -> dict[str, Any]:
        """The files, as the processor's arguments."""
        files: dict[str, Any] = {}
        for each in media:
            part = self.part(each.kind)
            if each.kind == "image":
                files.setdefault("images", []).append(image_of(each))
            else:
                files["sampling_rate"] = part.sampling_rate
                files.setdefault("audio", []).append(sound_of(each, self._fed_rate or part.sampling_rate))
        return files

    def _cut_short(self, media: Sequence[Media], sounds: Sequence[np.ndarray]) -> Iterator[str]:
        files = [each for each in media if each.kind == "audio"]
        for each, samples in zip(files, sounds):
            part = self.part("audio")
            window = getattr(part, "n_samples", None)
            if window and len(samples) > window:
                yield (
                    f"{Path(each.path).name} lasts {len(samples) / part.sampling_rate:.0f} s, and the processor's "
                    f"window is {window / part.sampling_rate:.0f} s. What comes after may not have been heard."
                )

    def _chat(self, prompt: Composite) -> str:
        if not getattr(self._processor, "chat_template", None):
            raise Refusal("The model's processor has no chat template. Give a plain prompt, without --chat.")
        # A processor's template takes every message's content as a list of parts.
        messages = [
            {**message, "content": [{"type": "text", "text": message["content"]}]}
            if isinstance(message.get("content"), str)
            else dict(message)
            for message in prompt["messages"]
        ]
        with bounded(messages, prompt["template_args"]):
            arguments = {"add_generation_prompt": True, **prompt["template_args"]}
            return self._processor.apply_chat_template(messages, tokenize=False, **arguments)

    def _with_placeholders(self, text: str, media: Sequence[Media]) -> str:
        """A text that does not say where its files go gets them in front."""
        marks = [self._placeholder(each.kind) for each in media]
        return "".join(mark for mark in marks if mark not in text) + text

    def _placeholder(self, kind: str) -> str:
        """What the chat template writes for such a file, which is not always the token that it expands to."""
        token = str(getattr(self._processor, f"{kind}_token", None) or "")
        if not token or not getattr(self._processor, "chat_template", None):
            return token
        word = {"type": "text", "text": "a"}
        with_file, without = self._pieces_of_chat([{"type": kind}, word]), self._pieces_of_chat([word])
        special = self._tokenizer.get_added_vocab()
        marks = [piece for piece in with_file if piece in special and piece not in without and piece.strip()]
        return "".join(marks) or token

    def _pieces_of_chat(self, content: Sequence[Mapping[str, str]]) -> list[str]:
        """Of a chat in which the user says only this."""
        messages = [{"role": "user", "content": content}]
        chat = Composite(text="", pair=None, messages=messages, template_args={}, media=[])
        return self._tokenizer.tokenize(self._chat(chat))

    @contextmanager
    def _refusing(self, what: str) -> Iterator[None]:
        try:
            yield
        except Refusal:
            raise
        except Exception as error:  # the processors of some models raise plain Exception
            raise Refusal(
                f"The processor in {self._path} cannot {what} under transformers {transformers.__version__}: "
                f"{first_line(error)}."
            ) from error


def _arrays(made: Mapping[str, Any], without: Sequence[str]) -> dict[str, np.ndarray]:
    return {key: np.asarray(value) for key, value in made.items() if key not in without and value is not None}


def _with_ids(made: Mapping[str, Any]) -> Processed:
    ids = tuple(int(token) for token in made["input_ids"][0])
    arrays = _arrays(made, without=("input_ids", "attention_mask", "labels"))
    by_token = (
        key for key, array in arrays.items() if array.dtype.kind != "f" and array.shape[:2] == (1, len(ids))
    )
    return Processed(ids, arrays, by_token=tuple(by_token))


def _places(own: Tokens, ids: Tokens, placeholders: set[int]) -> list[int]:
    """For each of `ids`, the place in `own` of the same token, else of the last word before it."""
    blocks = difflib.SequenceMatcher(None, own, ids, autojunk=False).get_matching_blocks()
    matched = {there + step: here + step for here, there, size in blocks for step in range(size)}
    word = next((place for place, token in enumerate(own) if token not in placeholders), 0)
    places = []
    for position, token in enumerate(ids):
        if token in placeholders and token in own:
            places.append(matched.get(position, own.index(token)))
        else:
            word = matched.get(position, word)
            places.append(word)
    return places
