"""Who recomputes the sides' operations: the built-in decoder, else stock transformers, else nobody."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bisect_cli.case.types import Side
from bisect_cli.errors import NoVerdict, refused
from bisect_cli.recording.passes import Passes, Traces
from bisect_cli.recording.sources import Source, Sources
from bisect_cli.referee.decoder import DecoderReferee
from bisect_cli.referee.interface import Referee
from bisect_cli.referee.reference import ReferenceReferee
from bisect_cli.workers.models import resolve
from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.settings import CHECKPOINT
from bisect_hooks.core.trace import Trace
from bisect_hooks.decoder.checkpoint import Checkpoint

# Of a side that runs transformers, these settings choose its release. Its patch, kernels and device stay behind.
_RELEASE = ("python", "requires", "env.PYTHONPATH", "engine_args.trust_remote_code")
_LEAVE_NO_MARK = (
    "engine",
    "model",
    "tokenizer",
    "dtype",
    "attention",
    "cache",
    "prefill_chunk",
    "autocast",
    "adapter",
    "names",
    "model_class",
)
_SETS_A_SIZE = re.compile(
    r"^config\..*(layers?|experts|heads|_dim|quantization_config|(hidden|intermediate|vocab)_size)(\.|$)"
)


def choose_referee(sources: Sources, a: Source, b: Source, trace_a: Trace, named: str | None) -> Referee:
    """The checkpoint's config as written is the standard, so that a side that misreads it is the one blamed."""
    spec = a.description.spec
    known = spec is not None and not spec.unsupported
    has_media = any(any(request.media) for request in trace_a.manifest.requests)
    has_towers = bool(a.description.towers or b.description.towers) or has_media
    whole = {"model_class": "architectures"} if has_media else {}
    if named is None and CHECKPOINT.key in a.side.settings and a.description.operations:
        named = a.side.settings[CHECKPOINT.key]  # the model that A was exported from
    if named is not None and has_towers:
        return _reference(sources, resolve(named), whole, a, b)
    if named is not None:
        try:
            return DecoderReferee.on_checkpoint(Checkpoint(resolve(named)))
        except Refusal as error:
            if known:
                raise refused(f"The referee cannot be used. {error}") from None
            return _reference(sources, resolve(named), {}, a, b)
    if not has_towers and a.checkpoint:
        return DecoderReferee.on_checkpoint(a.checkpoint)
    # The original is the standard, whichever side it is. But a merge is not the original of a base with an adapter.
    a_is_quantized = any(held.quantizer for held in trace_a.manifest.weights.values())
    if not has_towers and known and a_is_quantized and not a.description.updates and b.checkpoint:
        return DecoderReferee.on_checkpoint(b.checkpoint)
    if not has_towers and spec and known and a.live and trace_a.manifest.weights:
        return DecoderReferee(spec, a)
    if not has_towers and (spec is None or known) and b.checkpoint:
        return DecoderReferee.on_checkpoint(b.checkpoint)
    owner = next((side for side in (a, b) if side.folder and (side.folder / "config.json").is_file()), None)
    if owner is None or owner.folder is None:
        why = (
            "the model's checkpoint is not on this machine"
            if spec
            else "A does not describe its architecture"
        )
        if spec and spec.unsupported:
            why = f"the built-in decoder does not implement {', '.join(spec.unsupported)}, and {why}"
        return Referee(spec, a, why)
    try:
        return _reference(sources, owner.folder, {**whole, **owner.settings}, owner, b)
    except NoVerdict as error:
        return _nobody(a, error)


def prepared(referee: Referee, passes: Passes, traces: Traces) -> Referee:
    """`referee`, ready for these traces; or nobody, if it turns out that it cannot replay them."""
    try:
        referee.prepare(passes, traces)
    except NoVerdict as error:
        if not referee.optional:
            raise
        return _nobody(passes.a, error)
    return referee


def _nobody(a: Source, error: NoVerdict) -> Referee:
    return Referee(
        a.description.spec, a, f"transformers could not referee the model ({str(error).rstrip('.')})"
    )


def _reference(sources: Sources, folder: Path, shown: Mapping[str, Any], side: Source, b: Source) -> Referee:
    return ReferenceReferee(
        reference_source(sources, folder, shown, side, b), side if folder == side.folder else None
    )


def reference_source(
    sources: Sources, folder: Path, shown: Mapping[str, Any], side: Source, b: Source
) -> Source:
    """A trace's settings are a stranger's, so only a live side lends its release."""
    if side.side.is_reference and folder == side.folder:
        return sources.add(Side("referee", side.side.settings))  # the same process
    settings: dict[str, Any] = {"engine": "reference", "model": str(folder)}
    settings |= {key: value for key, value in shown.items() if key.startswith("config.")}
    if classes := [
        each["model_class"] for each in (side.settings, b.settings, shown) if "model_class" in each
    ]:
        # Only a name, which the reference looks up among transformers' own.
        settings["model_class"] = str(classes[0])
    if not side.live and any(_SETS_A_SIZE.search(key) for key in settings):
        raise refused("the trace overrides a size of its model; name its checkpoint with --referee")
    if (
        b.live
        and b.folder == folder
        and any(key.endswith("trust_remote_code") and on for key, on in b.side.settings.items())
    ):
        settings["engine_args.trust_remote_code"] = True  # the user lets this very code run
    if side.live and side.side.settings["engine"] in ("torch", "reference"):
        settings |= {key: value for key, value in side.side.settings.items() if key in _RELEASE}
    host = side.side.settings if folder == side.folder and not sources.in_turn and _is_stock(side) else None
    return sources.add(Side("referee", settings, host=host))


def _is_stock(side: Source) -> bool:
    """Whether nothing in the side's process can have changed transformers or torch."""
    own = {key for key in side.side.settings if not key.startswith("config.")} - {*_RELEASE, *_LEAVE_NO_MARK}
    return side.live and side.side.settings["engine"] == "torch" and not own
