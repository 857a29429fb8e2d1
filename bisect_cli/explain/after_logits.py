"""How the sides differ before the first layer and after the last, whether or not this run reached it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from bisect_cli.errors import NoVerdict
from bisect_cli.judge.results import Difference
from bisect_cli.recording.passes import Passes
from bisect_cli.recording.sources import Source

_CHAT = (
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "Hi"},
    {"role": "user", "content": "Who are you"},
)


def generation_differences(passes: Passes) -> list[Difference]:
    if passes.alone:
        return []
    a, b, found = passes.a.description, passes.b.description, []
    if a.generation is not None and b.generation is not None:
        found += [(key, a.generation.get(key), b.generation.get(key)) for key in a.generation | b.generation]
    if a.stop_ids is not None and b.stop_ids is not None:
        found.append(("eos_token_id", sorted(set(a.stop_ids)), sorted(set(b.stop_ids))))
    found += _of_tokenizers(passes)
    return [
        Difference(kind="generation", key=key, a=first, b=second)
        for key, first, second in found
        if first != second
    ]


def _of_tokenizers(passes: Passes) -> Iterator[tuple[str, object, object]]:
    a, b = passes.a, passes.b
    files = a.description.files, b.description.files
    if files[0] and files[1]:
        yield "chat_template", files[0].template, files[1].template
        if files[0].decoder and files[1].decoder:
            yield "decoder", files[0].decoder, files[1].decoder
        return
    # A conversion brings its own copy of the template, which can only be tried.
    places = {str(side.settings.get("tokenizer", side.settings.get("model"))) for side in (a, b)}
    # Given only ids, a side's tokenizer has not been used, and may not work.
    if len(places) == 1 or not (a.live and b.live) or all(prompt.token_ids for prompt in passes.prompts):
        return
    if a.runner.pieces([0]) is not None and b.runner.pieces([0]) is not None:
        yield "chat_template", _chat(a), _chat(b)


def _chat(source: Source) -> list[int] | None:
    with suppress(NoVerdict):  # it has no template
        return list(source.runner.encode([_CHAT])[0])
    return None
