"""The `litertlm` engine. It cannot be forced or watched, so it answers the questions that a server would.

It scores the end of the prompt, and at each step the chosen token and a few of the other side's likeliest.
`run_text_scoring` of 0.18.1 loses the prompt's second-to-last token, so the engine tests for that when it
starts, and then gives it a spare one. A release that scores a text differently after a prefill and after a
decode is refused.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import litert_lm

from bisect_hooks.core.engine import Engine, Written, is_composite, split_chat
from bisect_hooks.core.errors import Refusal, if_it_crashes
from bisect_hooks.core.releases import newer_than_tested
from bisect_hooks.core.replies import Answer, ServerDescription
from bisect_hooks.core.settings import Settings, family, first_given
from bisect_hooks.core.tap import Tap
from bisect_hooks.core.types import Description, Note, Request, Tokens, Watch
from bisect_hooks.engines.litert.bundles import mapped
from bisect_hooks.engines.litert.precision import precision_of
from bisect_hooks.engines.litertlm.answers import answer
from bisect_hooks.engines.litertlm.formats import rounding_of_bundle
from bisect_hooks.engines.litertlm.sessions import Sessions

PACKAGE, NEWEST_TESTED = "litert-lm-api", "0.20.1"
_CHECK_TEXT = "one two three four five"
_CHECK_LIMIT = 0.25  # nats between a prefill and a decode: a lost or doubled token moves a score by several
_TRY_LITERT = "To run the graph without LiteRT-LM, set engine=litert."


def load(settings: Settings) -> Engine:
    return LiteRTLM(settings)


class LiteRTLM(Engine):
    def __init__(self, settings: Settings) -> None:
        if key := first_given(settings, "names", "tokenizer", "config."):
            raise Refusal(f"LiteRT-LM takes everything from the bundle. Set {key} for the other side only.")
        self._path = Path(settings["model"])
        if mapped(self._path)[:8] != b"LITERTLM":
            raise Refusal(f"{self._path.name} is not a .litertlm bundle. {_TRY_LITERT}")
        self._backend = settings.get("backend", "cpu")
        self._dtype = precision_of(settings, "activation_data_type", self._backend == "gpu")
        self._rounding = rounding_of_bundle(self._path, self._backend == "cpu", self._dtype)
        litert_lm.set_min_log_severity(litert_lm.LogSeverity.ERROR)
        arguments = {
            "backend": litert_lm.Backend.GPU() if self._backend == "gpu" else litert_lm.Backend.CPU(),
            "activation_data_type": litert_lm.ActivationDataType.from_str(self._dtype.replace("float", "fp")),
            "max_num_tokens": settings.get("max_num_tokens"),
            "cache_dir": ":nocache",  # else it writes beside the bundle
        }
        with self._running("load the bundle"):
            try:
                engine = litert_lm.Engine(str(self._path), **arguments | family(settings, "engine_args."))
            except TypeError as error:
                raise Refusal(f"LiteRT-LM refuses engine_args: {error}.") from None
            with litert_lm.ModelInfo(self._path) as info:
                sizes = [size for size in (engine.max_num_tokens, info.max_context_tokens) if size]
            self._sessions = Sessions(engine, races=self._backend == "gpu")
            self._slots = min(sizes, default=sys.maxsize)
            self._stops = [tuple(stop) for stop in engine.eos_token_ids if stop]
            self._notes = tuple(self._disclose())

    def describe(self) -> Description:
        return Description(
            engine="litertlm",
            dtype=self._dtype,
            device=self._backend,
            versions={PACKAGE: version(PACKAGE)},
            settings={"backend": self._backend, "activation_data_type": self._dtype},
            notes=self._notes,
        )

    def run(self, requests: Sequence[Request], watch: Watch, tap: Tap) -> Sequence[Sequence[Tokens]]:
        raise Refusal(f"LiteRT-LM shows no tensors, so it cannot be recorded. {_TRY_LITERT}")

    def close(self) -> None:
        self._sessions.engine.close()

    def as_server(self) -> ServerDescription:
        inside = {"engine": "litert"}
        if (self._backend, self._dtype) != ("cpu", "float32"):
            inside |= {"accelerator": self._backend, "precision": self._dtype}
        return ServerDescription(
            "LiteRT-LM",
            self.describe().versions,
            rounding=self._rounding,
            takes_ids=True,
            inside=inside if self._rounding else {},  # else the litert engine cannot read the graph
            notes=self._notes,
        )

    def encode(self, prompt: Written) -> Tokens:
        if is_composite(prompt):
            return super().encode(prompt)
        with self._running("tokenize the prompt"):
            text = prompt if isinstance(prompt, str) else self._render(prompt)
            return self._sessions.start + self._sessions.tokenize(text)

    def answer(self, prompt: Sequence[int], steps: int) -> Answer:
        ids, sessions = tuple(prompt), self._sessions
        # A prefill may not fill the last slot, and a scoring may need one more.
        if (room := self._slots - 1 - len(ids)) < 1:
            raise Refusal(
                f"The prompt has {len(ids)} tokens, and LiteRT-LM's cache leaves room for {self._slots - 2}. "
                "Give a shorter one, or convert the model with a longer cache."
            )
        if sessions.prefill_for(ids) is None:
            start = f", after its start token {sessions.start[0]}" if sessions.start else ""
            raise Refusal(
                f"LiteRT-LM takes only text{start}, and none gives these ids. Give the prompt with -p."
            )
        with self._running("decode"):
            return answer(sessions, self._stops, ids, min(steps, room), self._slots)

    def scores(self, asked: Sequence[Sequence[Sequence[int]]]) -> list[list[float]]:
        """For each pair of a context and its targets."""
        with self._running("score"):
            return [self._sessions.scores(tuple(context), tuple(targets)) for context, targets in asked]

    def lead(self, prompt: Sequence[int], before: Sequence[int], rival: int, chosen: int) -> float | None:
        """How much higher the rival scores than the chosen token, after `before` was decoded as in an answer."""
        with self._running("score"):
            one, other = (
                self._sessions.scores_in_one_run(tuple(prompt), (*before, token))[len(before) :]
                for token in (rival, chosen)
            )
        return one[0] - other[0] if one and other else None

    def _render(self, chat: Any) -> str:
        """As a conversation would: its own engine fills the template, from messages in its own form."""
        messages, args = split_chat(chat)
        if args.pop("continue_final_message", False) or not args.pop("add_generation_prompt", True):
            raise Refusal("LiteRT-LM always starts a new turn of the model's. Give the prompt as text.")
        tools = [_Described(tool) for tool in args.pop("tools", None) or ()]
        with self._sessions.engine.create_conversation(
            messages=list(messages[:-1]), tools=tools, extra_context=args
        ) as conversation:
            try:
                text = conversation.render_message_to_string(messages[-1])
            except RuntimeError as error:  # 0.18.1 returns an empty text instead
                print(error, file=sys.stderr)
                text = ""
        if not text:
            raise Refusal(
                "LiteRT-LM cannot fill the bundle's chat template; its log says why. It gives each content as a "
                "list of parts, which a template must take. To judge the rest, give the prompt as text."
            )
        return text

    def _disclose(self) -> Iterator[Note]:
        checked = "it scores the same tokens alike after a prefill and after a decode"
        if newer := newer_than_tested("LiteRT-LM", version(PACKAGE), NEWEST_TESTED, checked):
            self._check_scoring()
            yield from newer
        if self._sessions.scoring_loses_a_token:
            yield Note(
                "scoring",
                "LiteRT-LM's run_text_scoring as an app would call it: in this release it loses the prompt's "
                "second-to-last token. It was given a spare one.",
            )
        if self._backend == "gpu":
            yield Note(
                "device", "A phone's GPU: this machine's ran the model, and a phone has other kernels."
            )
            yield Note(
                "scoring",
                "Log-probabilities after more than two decode steps in a row: on the GPU a race in LiteRT-LM now "
                "and then spoils those. Tokens were scored in pairs, and everything was asked several times.",
            )

    def _check_scoring(self) -> None:
        ids = self.encode(_CHECK_TEXT)[:12]
        decoded = self._sessions.scores(ids[:2], ids[2:])
        prefilled = [s for n in range(2, len(ids)) for s in self._sessions.scores(ids[:n], ids[n : n + 1])]
        complete = len(decoded) == len(prefilled) == len(ids) - 2
        if not complete or any(abs(one - other) > _CHECK_LIMIT for one, other in zip(decoded, prefilled)):
            raise Refusal(
                f"LiteRT-LM {version(PACKAGE)} scores the same tokens differently after a prefill and after a "
                f"decode, so its scores cannot be read. Set requires={PACKAGE}=={NEWEST_TESTED}."
            )

    @contextmanager
    def _running(self, doing: str) -> Iterator[None]:
        """The library's errors say only that a call failed. The reason is in the log."""
        way_out = (
            "Set backend=cpu to see whether the bundle is sound." if self._backend == "gpu" else _TRY_LITERT
        )
        if_it_crashes(way_out)
        try:
            yield
        except RuntimeError as error:
            print(error, file=sys.stderr)
            raise Refusal(f"LiteRT-LM could not {doing}; its log says why. {way_out}") from None
        finally:
            if_it_crashes(None)


class _Described(litert_lm.Tool):
    """A tool that the template may show, and that is never called."""

    def __init__(self, description: Mapping[str, Any]) -> None:
        self._description = (
            description if "function" in description else {"type": "function", "function": description}
        )

    def get_tool_description(self) -> dict[str, Any]:
        return dict(self._description)

    def execute(self, param: Mapping[str, Any]) -> Any:
        raise NotImplementedError
