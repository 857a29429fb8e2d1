"""Built-in text: a natural prompt of any length, and one that shows up differences between tokenizers."""

from __future__ import annotations

import random

PROBE = "In 2019, 1234567 visitors paid $3.50 each.\n\nCafé naïve: Привет, мир! 你好，世界。 x  =  f(y_1);\tdon't STOP"

_WHO = (
    "the ferry's captain",
    "a young geologist",
    "the baker's daughter",
    "an old surveyor",
    "the night nurse",
    "a teacher from the coast",
    "the station master",
    "one of the gardeners",
    "the town's only printer",
)
_WHEN = (
    "Early on Monday",
    "After the first frost",
    "In the spring of that year",
    "Just before noon",
    "When the rain had stopped",
    "Three weeks later",
    "On the last day of the fair",
    "Long after dark",
)
_DID = (
    "counted the boats in the harbour",
    "drew a map of the valley",
    "repaired the clock above the market",
    "wrote a long letter to the council",
    "measured the depth of the river",
    "carried the books upstairs",
    "planted a row of apple trees",
    "found a key under the bridge",
    "read the old reports aloud",
)
_THEN = (
    "and nobody asked why",
    "because the road was still closed",
    "although it took most of the day",
    "while the others waited outside",
    "and then walked home along the canal",
    "as the law required",
    "so that the work could begin again",
    "but the numbers did not add up",
    "with help from two neighbours",
)


def natural_text(tokens: int) -> str:
    """Always the same, and at least `tokens` long under any tokenizer: it has that many words."""
    choose = random.Random(0).choice
    sentences = [
        f"{choose(_WHEN)}, {choose(_WHO)} {choose(_DID)}, {choose(_THEN)}." for _ in range(tokens // 14 + 1)
    ]
    return "\n\n".join(" ".join(sentences[start : start + 5]) for start in range(0, len(sentences), 5))


def arbitrary_ids(count: int, vocab: int) -> tuple[int, ...]:
    """For a model with no tokenizer. The lowest ids are left out, being special in most vocabularies."""
    generator = random.Random(0)
    return tuple(generator.randrange(min(3, vocab - 1), vocab) for _ in range(count))
