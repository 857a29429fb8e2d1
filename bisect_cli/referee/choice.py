"""Who recomputes the sides' operations: the built-in decoder, else A itself in float32, else nobody."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from bisect_cli.case.types import Side
from bisect_cli.errors import NoVerdict
from bisect_cli.record.sources import Source, Sources
from bisect_cli.workers.models import resolve
from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.spec import Spec
from bisect_hooks.core.trace import Trace
from bisect_hooks.core.types import Weight
from bisect_hooks.decoder.checkpoint import Checkpoint
from bisect_hooks.engines import engine_info


@dataclass(frozen=True)
class Referee:
    """With neither `decoder` nor `engine`, there is no replay, and drift decides."""

    spec: Spec | None
    decoder: bool = False
    checkpoint: Checkpoint | None = None  # the true weights; without it they are `owner`'s
    owner: Source | None = None
    engine: Source | None = None  # a patchable side in float32
    why_not: str = ""  # the decoder

    @property
    def name(self) -> str | None:
        if self.engine:
            return f"{self.engine.side.settings['engine']} in float32, patched"
        return "the built-in decoder" if self.decoder else None

    def weights(self, layer: int | None, names: list[str]) -> Mapping[str, Weight]:
        if self.checkpoint:
            return self.checkpoint.weights(layer)
        return self.owner.weights(layer, names) if self.owner else {}


def choose_referee(sources: Sources, a: Source, b: Source, trace_a: Trace, named: str | None) -> Referee:
    """The checkpoint's config as written is the standard, so that a side that misreads it is the one blamed."""
    spec = a.description.spec
    if named is not None:
        try:
            checkpoint = Checkpoint(resolve(named))
        except Refusal as error:
            if spec is None or not spec.unsupported:
                raise NoVerdict(f"The referee cannot be used. {error}", refused=True) from None
            return Referee(
                spec,
                owner=a,
                engine=sources.add(Side("referee", _float32({"engine": "torch", "model": named}))),
            )
        return Referee(checkpoint.spec, True, checkpoint)
    if a.checkpoint:
        return Referee(a.checkpoint.spec, True, a.checkpoint)
    if spec and not spec.unsupported and a.live and trace_a.manifest.weights:
        return Referee(spec, True, owner=a)
    if spec is None or not spec.unsupported:
        if b.checkpoint:
            return Referee(b.checkpoint.spec, True, b.checkpoint)
        why = (
            "the model's weights are not on this machine" if spec else "A does not describe its architecture"
        )
    else:
        why = f"the built-in decoder does not implement {', '.join(spec.unsupported)}"
    if spec and a.live and a.description.patchable:
        return Referee(
            spec, owner=a, engine=sources.add(Side("referee", _float32(a.side.settings))), why_not=why
        )
    return Referee(spec, owner=a, why_not=why)


def _float32(settings: Mapping[str, object]) -> dict[str, object]:
    lossy = {setting.key for setting in engine_info(str(settings["engine"])).settings if setting.lossy}
    return {key: value for key, value in settings.items() if key not in lossy} | {"dtype": "float32"}
