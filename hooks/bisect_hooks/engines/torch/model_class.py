"""Which of transformers' classes runs a checkpoint."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import transformers

from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.settings import Settings
from bisect_hooks.engines.torch.towers.structure import config_has_encoder, has_encoder

AS_NAMED = "architectures"  # the class that the config names


def class_for(settings: Settings, config: Any) -> Any:
    """A model that can read images has a class for its text alone too. That one serves unless `model_class` is set."""
    asked = settings.get("model_class")
    if asked not in (None, AS_NAMED):
        if found := _model_class(asked):
            return found
        raise Refusal(
            f"transformers {transformers.__version__} has no model class {asked}. Check model_class."
        )
    named = next(filter(None, map(_model_class, config.architectures or ())), None)
    if named is None or (getattr(config, "auto_map", None) and settings.get("engine_args.trust_remote_code")):
        return _by_config(config, settings)
    if asked or _pools(settings) or config_has_encoder(config):
        return named
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return named
    # A checkpoint of a language model may name the class that lacks its head, which is tied to its embeddings.
    is_bare = transformers.MODEL_MAPPING.get(type(config), None) is named
    is_decoder = is_bare and type(config) not in transformers.MODEL_FOR_MASKED_LM_MAPPING
    return transformers.AutoModelForCausalLM if named.can_generate() or is_decoder else named


def generates(model: Any, settings: Settings) -> bool:
    return model.can_generate() and not _pools(settings)


def runs_towers(model: Any, settings: Settings) -> bool:
    """A language model that can read images too is run on its text alone, unless `model_class` is set."""
    return "model_class" in settings or has_encoder(model) or not generates(model, settings)


def _pools(settings: Settings) -> bool:
    return (Path(settings["model"]) / "modules.json").is_file()


def _by_config(config: Any, settings: Settings) -> Any:
    if _pools(settings):
        return transformers.AutoModel
    if config_has_encoder(config) and type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForSeq2SeqLM
    return transformers.AutoModelForCausalLM


def _model_class(name: object) -> Any:
    found = getattr(transformers, name, None) if isinstance(name, str) and name.isidentifier() else None
    return found if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel) else None
