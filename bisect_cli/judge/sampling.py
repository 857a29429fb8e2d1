"""After the logits: the token that each side chooses, where it stops, and the text that it makes of the ids.

The standard is each side's own `generation_config.json`. A side is named only if it departs from that.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from bisect_cli.judge.outputs import NEAR_TIE, noise
from bisect_cli.judge.recorded import Pair, Recorded
from bisect_cli.judge.results import Blame, Cause, Finding, Letter
from bisect_hooks.core.formats import coarsest, roundoff
from bisect_hooks.core.sampling import RARE, acting, process
from bisect_hooks.core.types import Description, ModelFiles

# With logits this close, a tie behind processors that we cannot see comes about once in ten thousand steps.
SAME_LOGITS = 1e-4
SCORE_ROUNDINGS = 4  # in u: each of two scores may be rounded as a logit, and again after a penalty
# Libraries honestly differ in how they print a special token or an id that they lack, and in the spaces round it.
_SPECIAL = r"\u2047|<(?!0x)[^<>]*>|\[/?[A-Z_]+\]"
_NEXT_CHARACTER = re.compile(rf"((?:\s|{_SPECIAL})*+)(\S|\Z)")

Generation = Mapping[str, Any]


def sampling_fault(sides: Pair, cache_free: bool) -> Finding | None:
    """The logits agree, yet the token chosen or the stop differs. With `cache_free`, A runs each step as a first."""
    restarts = cache_free and "begin_suppress_tokens" in (sides.b.description.generation or {})
    found = [None if restarts else _choice_fault(sides), _stop_fault(sides)]
    return min(filter(None, found), key=lambda finding: finding.step, default=None)


def text_fault(sides: Pair) -> Finding | None:
    """The same ids, made into different text."""
    if sides.a.choices.fed != sides.b.choices.fed:
        return None
    texts = [_fed_text(side) for side in (sides.a, sides.b)]
    if texts[0] is None or texts[1] is None:
        return None
    places = _first_other_character(texts[0], texts[1])
    if places is None:
        return None
    shown = [shown_value(str(text)[max(place - 12, 0) : place + 20]) for text, place in zip(texts, places)]
    cause = Cause(
        kind="tokenizer",
        evidence=f"Of the same ids, A's tokenizer makes {shown[0]} and B's makes {shown[1]}.",
        advice="Compare the tokenizers' decoders, or give both sides one with -s tokenizer=PATH.",
    )
    return Finding(
        stage="sampling", request=sides.b.line.number, tensor="text", method="exact", causes=[cause]
    )


def _first_other_character(a: str, b: str) -> tuple[int, int] | None:
    """Where in each text they part, character by character with the spaces before it."""
    for number, (first, second) in enumerate(zip(_NEXT_CHARACTER.finditer(a), _NEXT_CHARACTER.finditer(b))):
        if "\ufffd" in (first[2], second[2]):
            return None  # a broken character swallows more bytes in one library than in another
        # Some decoders drop the space that starts a text.
        spaces_count = number > 0 and not (first[1] + second[1]).strip()
        if first[2] != second[2] or (spaces_count and first[1] != second[1]):
            return first.start(), second.start()
    return None


def standard_for(side: Letter, a: Description, b: Description) -> ModelFiles | None:
    """The checkpoint that a side should obey. A B that has none, such as a GGUF, is held to A's."""
    return a.files if side == "a" else b.files or a.files


def shown_value(value: Any) -> str:
    text = "unset" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 60 else text[:57] + "..."


def has_unjudged_choice(sides: Pair) -> bool:
    """The sides chose differently, and both do more to their logits than they say."""
    if sides.a.choices.output.tokens == sides.b.choices.output.tokens:
        return False
    return all(_passed_over(sides, side, _generation(sides, side)) for side in ("a", "b"))


def _choice_fault(sides: Pair) -> Finding | None:
    a, b = sides.a.choices, sides.b.choices
    steps = [step for step in _common_steps(sides) if a.output.tokens[step] != b.output.tokens[step]]
    if not steps:
        return None
    letters: tuple[Letter, Letter] = ("a", "b")
    said = {side: _generation(sides, side) for side in letters}
    gaps = {side: _passed_over(sides, side, said[side]) for side in letters}
    secretive = [side for side in letters if gaps[side]]
    for step in steps:
        if not secretive:
            swapped = _scores(sides.a, step, said["b"]).argmax(), _scores(sides.b, step, said["a"]).argmax()
            unswapped = _scores(sides.a, step, said["a"]).argmax(), _scores(sides.b, step, said["b"]).argmax()
            if swapped != unswapped:
                return _other_settings(sides, step, said)
        elif len(secretive) == 2:
            if noise(a.logits[step], b.logits[step]) < SAME_LOGITS:
                evidence = f"{_choices(sides, step)} Both pass over tokens that their own logits put ahead."
                return _found(sides, step, None, evidence, "Compare their penalties and logits processors.")
        elif step in gaps[side := secretive[0]]:
            if said[side].keys() & set(RARE) and said["a"] != said["b"]:
                return _other_settings(sides, step, said)
            own = sides.of(side)
            evidence = (
                f"{side.upper()} chose token {own.choices.output.tokens[step]}, though its own logits put token "
                f"{int(_scores(own, step, said[side]).argmax())} ahead by {gaps[side][step]:.3g}."
            )
            return _found(
                sides, step, side, evidence, "Look for a penalty or a filter in its generation code."
            )
    return None


def _common_steps(sides: Pair) -> list[int]:
    a, b = sides.a.choices.logits, sides.b.choices.logits
    return [step for step in sorted(b) if step in a and a[step].shape == b[step].shape]


def _scores(side: Recorded, step: int, generation: Generation) -> np.ndarray:
    return process(side.choices.logits[step], side.line.prompt + side.choices.fed[:step], step, generation)


def _generation(sides: Pair, side: Letter) -> Generation:
    """What the side says that it does. If it does not say, the first known settings that give all its choices."""
    said = sides.of(side).description.generation
    if said is not None:
        return acting(said)
    files = [recorded.description.files for recorded in (sides.of(side), sides.a, sides.b)]
    guesses = (acting(found.generation) for found in files if found)
    return next((guess for guess in guesses if not _passed_over(sides, side, guess)), {})


def _passed_over(sides: Pair, side: Letter, generation: Generation) -> dict[int, float]:
    """By step: how far below its own best score the side chose, where that is more than a tie."""
    own, gaps = sides.of(side), {}
    for step in _common_steps(sides):
        scores, token = _scores(own, step, generation), own.choices.output.tokens[step]
        gap = float(scores.max()) - float(scores[token]) if token < len(scores) else 0.0
        if gap > SAME_LOGITS and gap > _widest_tie(sides, own, step, scores):
            gaps[step] = gap
    return gaps


def _widest_tie(sides: Pair, own: Recorded, step: int, scores: np.ndarray) -> float:
    """A side chooses from its own logits, so only its own rounding excuses it, however far the other side is."""
    format = coarsest([own.description.dtype, own.choices.format])
    rounding = SCORE_ROUNDINGS * roundoff(format) * abs(float(scores.max()))
    between_sides = NEAR_TIE * noise(sides.a.choices.logits[step], sides.b.choices.logits[step])
    return max(min(rounding, between_sides), _logprob_rounding(scores, own.description.dtype))


def _logprob_rounding(scores: np.ndarray, format: str) -> float:
    """Some loops choose by log-probabilities in the model's format, in which close logits become equal."""
    with np.errstate(all="ignore"):
        return 2 * roundoff(format) * float(np.nan_to_num(np.log(np.exp(scores - scores.max()).sum())))


def _choices(sides: Pair, step: int) -> str:
    a, b = (side.choices.output.tokens[step] for side in (sides.a, sides.b))
    return f"From the same logits, A chose token {a} and B token {b}."


def _other_settings(sides: Pair, step: int, said: Mapping[Letter, Generation]) -> Finding:
    keys = [key for key in {**said["a"], **said["b"]} if said["a"].get(key) != said["b"].get(key)]
    values = "; ".join(
        f"{key} is {shown_value(said['a'].get(key))} for A and {shown_value(said['b'].get(key))} for B"
        for key in keys
    )
    side, why = _blame(
        sides, lambda side, files: any(said[side].get(k) != files.generation.get(k) for k in keys)
    )
    advice = "Give both sides the same generation settings, or pass --ignore sampling."
    return _found(sides, step, side, f"{_choices(sides, step)} {values}.{why}", advice)


def _blame(sides: Pair, disobeys: Callable[[Letter, ModelFiles], bool]) -> tuple[Blame | None, str]:
    """Who departs from its checkpoint, and the sentence that says so."""
    a, b = (standard_for(side, sides.a.description, sides.b.description) for side in ("a", "b"))
    wrong = bool(a and disobeys("a", a)), bool(b and disobeys("b", b))
    if all(wrong):
        return "both", " Neither obeys the model's generation config."
    if any(wrong):
        side: Letter = "a" if wrong[0] else "b"
        return side, f" {side.upper()} does not obey the model's generation config."
    return None, " Their models' generation configs differ." if a and b else ""


def _stop_fault(sides: Pair) -> Finding | None:
    ends = {"a": next(_ends(sides, sides.a), None), "b": next(_ends(sides, sides.b), None)}
    reached = [end for end in ends.values() if end]
    if not reached or (len(reached) == 2 and reached[0][0] == reached[1][0]):
        return None
    step, stop = first = min(reached, key=lambda end: end[0])
    stops, goes_on = "AB" if first == ends["a"] else "BA"

    def disobeys(side: Letter, files: ModelFiles) -> bool:
        asked = stop in (
            files.stop_ids if isinstance(stop, int) else files.generation.get("stop_strings", ())
        )
        return asked != (side.upper() == stops)

    side, why = _blame(sides, disobeys)
    what = f"chose token {stop}" if isinstance(stop, int) else f"wrote {shown_value(stop)}"
    evidence = f"Both {what}. It ends the text for {stops}, but {goes_on} goes on.{why}"
    return _found(sides, step, side, evidence, "Give both sides the same stop tokens and strings.")


def _ends(sides: Pair, side: Recorded) -> Iterator[tuple[int, int | str]]:
    """The steps at which the side would stop, each with its reason, as far as both sides tell their stops."""
    a, b = sides.a.description, sides.b.description
    ids = () if a.stop_ids is None or b.stop_ids is None else side.description.stop_ids or ()
    said = {} if a.generation is None or b.generation is None else side.description.generation or {}
    pieces, text = sides.a.choices.output.pieces or sides.b.choices.output.pieces, ""
    for step in range(side.steps):
        token = side.choices.fed[step]
        if any(token != other.choices.output.tokens[step] for other in (sides.a, sides.b)):
            text = ""
            continue
        text += pieces[step] if pieces else ""
        if token in ids:
            yield step, token
        yield from ((step, string) for string in said.get("stop_strings", ()) if string and string in text)


def _fed_text(side: Recorded) -> str | None:
    output = side.choices.output
    return output.text if output.tokens == side.choices.fed else output.fed_text


def _found(sides: Pair, step: int, side: Blame | None, evidence: str, advice: str) -> Finding:
    return Finding(
        stage="sampling",
        request=sides.b.line.number,
        step=step,
        tensor="logits",
        position=len(sides.b.line.prompt) - 1 + step,
        side=side,
        method="exact",
        causes=[Cause(kind="sampling", evidence=evidence, advice=advice)],
    )
