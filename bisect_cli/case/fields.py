"""Sorts the fields of a request that were not used, so that the report can list every one."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from bisect_cli.case.secrets import scrub
from bisect_cli.case.types import Prompt
from bisect_cli.case.values import plain_key

MOST_LISTED = 40

# Tables in which servers take their sampling settings. Whatever is unknown in one may change the output.
GROUPS = ("options", "parameters", "sampling_params", "generation_config", "inference_config")
_HARMLESS = re.compile(
    r"model(_id|_name)?|stream(_options)?|(\w+_)?id|rid|user|method|url|metadata|store|keep_alive|service_tier"
    r"|anthropic_version|max_(\w+_)?tokens|n(um)?_predict|(\w+_)?logprobs?|n_probs|details|echo|return_\w+"
    r"|labels|offset_mapping|special_tokens_mask"
)
_CHANGES_OUTPUT = re.compile(
    r"temperature|(top|min|typical)_[pka]|\w+_penalty|repeat_last_n|no_repeat_ngram_size|mirostat\w*|(dry|xtc)_\w+"
    r"|seed|n|best_of|do_sample|num_beams|use_beam_search|samplers|logit_bias|logits_processors|bad_words\w*"
    r"|allowed_token_ids|stop\w*|ignore_eos|eos_token_id|min_(new_)?tokens|(include|skip)_\w+"
    r"|response_format|format|grammar|json_schema|regex|ebnf|guided_\w+|structured_outputs|tool_choice"
    r"|function_call|parallel_tool_calls|think|thinking|enable_thinking|reasoning(_effort)?|suffix|context"
    r"|(chat_)?template|chat_template_kwargs|system|tools|documents|add_\w+|continue_final_message|truncat\w+"
    r"|dimensions|normalize|prompt_name|mm_processor_kwargs"
    r"|lora\w*|adapter_id|previous_response_id|position_ids|token_type_ids|attention_mask|(prompt|input)_embeds"
)
# The values that ask for what a run does anyway: one greedy, unconstrained continuation.
_NEUTRAL = {
    "temperature": 0,
    "top_p": 1,
    "min_p": 0,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "repeat_penalty": 1,
    "n": 1,
    "best_of": 1,
    "num_beams": 1,
    "do_sample": False,
    "ignore_eos": True,
    "tool_choice": "auto",
}


def is_setting(key: str) -> bool:
    """Whether a field is known to hold something else than a prompt."""
    return key in GROUPS or bool(_HARMLESS.fullmatch(key) or _CHANGES_OUTPUT.fullmatch(key))


def sort_unused(fields: Mapping[str, Any]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The names of the fields that could change a server's output, and those of the others."""
    found = list(_names(fields))
    unapplied = tuple(name for name, matters in found if matters)
    passed_over = tuple(name for name, matters in found if not matters)
    return unapplied, passed_over


def unused_notes(prompts: Sequence[Prompt]) -> Iterator[tuple[str, str]]:
    """A kind and a sentence for each of the two sorts of fields that these requests have."""
    if names := _listed([name for prompt in prompts for name in prompt.unapplied]):
        yield (
            "request_fields",
            f"These request fields could change the output, and were applied on neither side: {names}.",
        )
    if names := _listed([name for prompt in prompts for name in prompt.passed_over]):
        yield "passed_over", f"Request fields passed over: {names}."


def _names(fields: Mapping[str, Any], group: str = "") -> Iterator[tuple[str, bool]]:
    for written, value in fields.items():
        key = plain_key(written)
        if value is None:
            continue
        if key in GROUPS and isinstance(value, Mapping) and not group:
            yield from _names(value, f"{key}.")
        elif _is_neutral(key, value):
            yield group + key, False
        else:
            unknown_in_a_group = bool(group) and not _HARMLESS.fullmatch(key)
            yield group + key, bool(_CHANGES_OUTPUT.fullmatch(key)) or unknown_in_a_group


def _is_neutral(key: str, value: Any) -> bool:
    if key == "token_type_ids":
        return not re.search("[1-9]", str(value))
    if isinstance(value, str | list | dict) and not value:
        return True
    return key in _NEUTRAL and isinstance(value, str | int | float) and value == _NEUTRAL[key]


def _listed(names: Sequence[str]) -> str:
    distinct = [scrub(name, {})[:60] for name in dict.fromkeys(names)]
    more = f" and {len(distinct) - MOST_LISTED:,} more" if len(distinct) > MOST_LISTED else ""
    return ", ".join(distinct[:MOST_LISTED]) + more
