"""What happens to the logits before a token is chosen, under the names of `generation_config.json`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bisect_hooks.core.wire import to_json

# Those that `process` carries out.
PROCESSORS = (
    "sequence_bias",
    "repetition_penalty",
    "no_repeat_ngram_size",
    "bad_words_ids",
    "suppress_tokens",
    "begin_suppress_tokens",
)
# They shape the distribution that a token is drawn from, and leave its likeliest token alone.
SAMPLER = ("temperature", "top_k", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff")
# They end the text, or keep it from ending. A run goes on past its end, so no engine carries them out.
ENDINGS = (
    "stop_strings",
    "max_time",
    "min_length",
    "min_new_tokens",
    "forced_eos_token_id",
    "exponential_decay_length_penalty",
)
# Each chooses another loop than one token at a time.
LOOPS = (
    "prompt_lookup_num_tokens",
    "assistant_early_exit",
    "use_mtp",
    "penalty_alpha",
    "dola_layers",
    "constraints",
    "force_words_ids",
)
# Those that no greedy run shows at work.
NOT_RUN = ("do_sample", "num_beams", *SAMPLER, *ENDINGS, *LOOPS)
# Processors that only transformers carries out.
RARE = (
    "guidance_scale",
    "encoder_repetition_penalty",
    "encoder_no_repeat_ngram_size",
    "forced_bos_token_id",
    "watermarking_config",
    "token_healing",
)
# The value that switches a setting off, where that is neither zero nor empty.
_OFF = {
    "repetition_penalty": 1,
    "encoder_repetition_penalty": 1,
    "guidance_scale": 1,
    "num_beams": 1,
    "temperature": 1,
    "top_p": 1,
    "typical_p": 1,
    "top_k": 50,  # transformers' default, which old releases fill in and new ones leave unset
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
}


def in_effect(config: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of a generation config that can change the text, apart from the stop tokens."""
    found = {}
    for key in (*PROCESSORS, *RARE, *NOT_RUN):
        value = config.get(key)
        if key == "sequence_bias" and isinstance(value, Mapping):
            value = list(value.items())
        if key == "stop_strings" and isinstance(value, str):
            value = [value]
        if value is not None and (value != _OFF[key] if key in _OFF else value):
            found[key] = to_json(value)
    return found


def acting(generation: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the settings that bear on a greedy choice."""
    return {key: value for key, value in generation.items() if key not in NOT_RUN}


def malformed(generation: Mapping[str, Any]) -> str | None:
    """The first setting whose value `process`, or a search for stop strings, could not use."""

    def is_list(value: Any, kinds: tuple[type, ...]) -> bool:
        return isinstance(value, list) and all(type(item) in kinds for item in value)

    def is_number(value: Any) -> bool:
        return value is None or (type(value) in (int, float) and abs(value) < 1e30)  # None: minus infinity

    def is_word(value: Any) -> bool:
        return is_list(value, (int,)) and bool(value)

    for key, value in generation.items():
        if key == "repetition_penalty":
            sound = value is not None and is_number(value) and value > 0
        elif key == "no_repeat_ngram_size":
            sound = type(value) is int and value > 0
        elif key in ("suppress_tokens", "begin_suppress_tokens"):
            sound = is_list(value, (int,))
        elif key == "bad_words_ids":
            sound = is_list(value, (list,)) and all(map(is_word, value))
        elif key == "sequence_bias":
            sound = is_list(value, (list,)) and all(
                len(entry) == 2 and is_word(entry[0]) and is_number(entry[1]) for entry in value
            )
        else:
            sound = key != "stop_strings" or is_list(value, (str,))
        if not sound:
            return key
    return None


def process(
    logits: np.ndarray, tokens: Sequence[int], step: int, generation: Mapping[str, Any]
) -> np.ndarray:
    """`logits` [token] after the processors, in transformers' order. `tokens` are all that came before."""
    if not generation.keys() & set(PROCESSORS):
        return logits
    scores, tokens = np.array(logits, np.float32), list(tokens)

    def known(ids: Sequence[int]) -> list[int]:
        return [token for token in ids if 0 <= token < len(scores)]

    def completing(word: Sequence[int]) -> list[int]:
        """The word's last token, if the text so far ends with the rest of it."""
        return known(word[-1:]) if len(word) == 1 or tokens[1 - len(word) :] == list(word[:-1]) else []

    for word, bias in generation.get("sequence_bias", ()):
        scores[completing(word)] += -np.inf if bias is None else bias
    if penalty := generation.get("repetition_penalty"):
        seen = known(sorted(set(tokens)))
        scores[seen] = np.where(scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty)
    if size := generation.get("no_repeat_ngram_size"):
        for start in range(len(tokens) - size + 1):
            scores[completing(tokens[start : start + size])] = -np.inf
    for word in generation.get("bad_words_ids", ()):
        scores[completing(word)] = -np.inf
    scores[known(generation.get("suppress_tokens", ()))] = -np.inf
    if step == 0:
        scores[known(generation.get("begin_suppress_tokens", ()))] = -np.inf
    return scores
