"""A model with PEFT's layers in it, made to look like the stock model with other weights.

Each of PEFT's layers gives its place in the tree to a copy of the module that it wraps, whose `forward` calls it. So
the adapter runs unmerged, as it is served, while modules and weights keep the names that its merge has.
"""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from bisect_hooks.core.errors import Refusal, first_line
from bisect_hooks.core.settings import Settings
from bisect_hooks.core.types import Note, Update, Weight
from bisect_hooks.core.updates import merged, split_like
from bisect_hooks.engines.torch.peft_loading import load_adapter, require_weights_only
from bisect_hooks.engines.torch.towers.structure import Towers, has_encoder

_TRAINED_IN_PLACE = (torch.float32, torch.bfloat16, torch.float16)


class _Stamp(NamedTuple):
    """It changes when a parameter is replaced or written to."""

    address: int
    version: int
    rows: int


class Adapter:
    """Whatever adapter a side has, by its setting or by its patch. Most have none."""

    def __init__(self) -> None:
        self.kinds: dict[str, Update] = {}  # by a parameter's path
        self.notes: list[Note] = []
        self._layers: dict[str, Any] = {}  # PEFT's, by path
        self._before: dict[str, _Stamp] = {}  # by a parameter's path

    def load(self, model: Any, settings: Settings) -> None:
        """Before any patch, which finds PEFT's own layers in the model."""
        self._before = dict(_stamps(model))
        if "adapter" in settings:
            self.notes = load_adapter(model, Path(settings["adapter"]))

    def hide(self, model: Any) -> Any:
        """After any patch. Returns the model to run."""
        if "peft" not in sys.modules:
            return model
        if isinstance(model, sys.modules["peft"].PeftModel):
            require_weights_only(model)
            model = model.get_base_model()
        for path, layer in list(_outermost(model)):
            self._layers[path] = layer
            parent, _, name = path.rpartition(".")
            setattr(model.get_submodule(parent), name, _stand_in(layer))
            self.kinds |= {f"{path}.{own}": kind for own, kind in _kinds(layer)}
        if self._layers:
            self._find_replaced(model)
            self._try_merging()
        return model

    def require_decoder_only(self, model: Any, towers: Towers) -> None:
        """The replay of an encoder takes in the decoder's projections of it, and knows no adapter."""
        if self.kinds and (has_encoder(model) or self.kinds.keys() & towers.parameters().keys()):
            raise Refusal(
                "An adapter on an encoder-decoder or a tower cannot be judged. Compare the adapter's merge."
            )

    def updates(self, weights: Mapping[str, Weight]) -> dict[str, Weight]:
        """For those of one layer's `weights` that the adapter changes."""
        found: dict[str, Weight] = {}
        for path in {weight.name for weight in weights.values()} & self.kinds.keys():
            parts = {name: weight for name, weight in weights.items() if weight.name == path}
            owner, _, own = path.rpartition(".")
            added = _added(self._layers[owner], own) if owner in self._layers else None
            pieces = {} if added is None else split_like(parts, added.cpu().numpy())
            if self.kinds[path].replaces:
                pieces = parts | merged(parts, pieces, {path: Update()})
            found |= pieces
        return found

    def merged_into(self, weights: Mapping[str, Weight]) -> Mapping[str, Weight]:
        return merged(weights, self.updates(weights), self.kinds)

    def _find_replaced(self, model: Any) -> None:
        """PEFT loads saved tables and biases straight into the model, and some methods rewrite what they wrap."""
        tables = {model.get_input_embeddings(), model.get_output_embeddings()}
        for path, stamp in _stamps(model):
            owner, _, own = path.rpartition(".")
            module = model.get_submodule(owner)
            may_be_trained = owner in self._layers or module in tables or own == "bias"
            if may_be_trained and stamp != self._before.get(path, stamp):
                rows = max(stamp.rows - self._before[path].rows, 0) if module in tables else 0
                self.kinds[path] = replace(self.kinds.get(path, Update()), replaces=True, added_rows=rows)

    def _try_merging(self) -> None:
        one_of_each_kind = {type(layer): path for path, layer in self._layers.items()}
        for kind, path in one_of_each_kind.items():
            layer = self._layers[path]
            try:
                for own, _ in _kinds(layer):
                    _added(layer, own)
            except (NotImplementedError, ValueError, RuntimeError, TypeError) as error:
                raise Refusal(
                    f"PEFT cannot merge the {kind.__name__} at {path}, so what it should compute is not known: "
                    f"{first_line(error)}. Give an adapter that can be merged."
                ) from error


def _stamps(model: Any) -> Iterator[tuple[str, _Stamp]]:
    for path, parameter in model.named_parameters(remove_duplicate=False):
        if type(parameter) is nn.Parameter and parameter.dtype in _TRAINED_IN_PLACE and parameter.ndim:
            yield path, _Stamp(parameter.data_ptr(), parameter._version, len(parameter))


def _is_tuner(module: Any) -> bool:
    from peft.tuners.tuners_utils import BaseTunerLayer

    return isinstance(module, BaseTunerLayer)


def _inner(module: Any) -> Any:
    """What one of PEFT's layers wraps. None for any other module."""
    if _is_tuner(module):
        return module.base_layer
    if not type(module).__module__.startswith("peft.") or not hasattr(module, "original_module"):
        return None
    if hasattr(module, "token_adapter"):
        return module.token_adapter
    trained = [name for name in module.active_adapters if name in module.modules_to_save]
    return (
        module.modules_to_save[trained[0]]
        if trained and not module.disable_adapters
        else module.original_module
    )


def _outermost(module: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, child in module.named_children():
        if _inner(child) is None:
            yield from _outermost(child, f"{prefix}{name}.")
        else:
            yield prefix + name, child


def _chain(layer: Any) -> list[Any]:
    """From one of PEFT's layers inwards, to the stock module."""
    chain = [layer]
    while (inner := _inner(chain[-1])) is not None:
        chain.append(inner)
    return chain


def _stand_in(layer: Any) -> nn.Module:
    """A module of the stock class, with the stock parameters, that calls PEFT's layer."""
    stock = _chain(layer)[-1]
    stand_in = object.__new__(type(stock))
    vars(stand_in).update(vars(stock))
    vars(stand_in).update(vars(nn.Module()))  # hooks of its own
    stand_in.training = stock.training
    for table in ("_parameters", "_buffers", "_modules"):
        getattr(stand_in, table).update(getattr(stock, table))
    vars(stand_in)["forward"] = layer.__call__
    return stand_in


def _tuners(layer: Any) -> list[Any]:
    """Those that add something as they run."""
    return [each for each in _chain(layer) if _is_tuner(each) and not (each.merged or each.disable_adapters)]


def _kinds(layer: Any) -> Iterator[tuple[str, Update]]:
    """By the stock module's name for each parameter that is updated."""
    chain = _chain(layer)
    if len(chain) > 1 and not any(map(_is_tuner, chain)) and chain[-1] is not layer.original_module:
        yield from ((own, Update(replaces=True)) for own, _ in chain[-1].named_parameters())
    for tuner in _tuners(layer):
        own = getattr(tuner, "parameter_name", "weight")
        if not _is_lora(tuner):
            yield own, Update()
        elif len(names := _active_loras(tuner)) == 1:
            [only] = names
            yield own, Update(tuner.r[only], tuner.lora_alpha[only], tuner.scaling[only])
        elif names:
            yield own, Update()
        if own == "weight" and not _is_plain_lora(tuner) and getattr(chain[-1], "bias", None) is not None:
            yield "bias", Update()


def _is_lora(tuner: Any) -> bool:
    return type(tuner).__module__.startswith("peft.tuners.lora.")


def _active_loras(tuner: Any) -> list[str]:
    return [name for name in tuner.active_adapters if name in tuner.r]


def _is_plain_lora(tuner: Any) -> bool:
    """Its update does not depend on the weight."""
    variants = (getattr(tuner, table, {}) for table in ("lora_variant", "use_dora", "lora_bias"))
    return _is_lora(tuner) and not any(value for table in variants for value in table.values())


def _added(layer: Any, own: str) -> torch.Tensor | None:
    """In float32, and in our layout: what PEFT would add to one parameter in merging."""
    tuners = [each for each in _tuners(layer) if getattr(each, "parameter_name", own) == own]
    if not tuners:
        return None
    stock = _chain(layer)[-1]
    with torch.no_grad():
        if len(tuners) == 1 and own == "weight" and _is_plain_lora(tuners[0]):
            added = _product(tuners[0])
        else:
            wide = copy.deepcopy(tuners[0]).float()
            wide.merge()
            added = getattr(_chain(wide)[-1], own).detach() - getattr(stock, own)
    return added.T if added is not None and added.ndim == 2 and type(stock).__name__ == "Conv1D" else added


def _product(lora: Any) -> torch.Tensor | None:
    """It needs no weight, so the base may be quantised."""
    names = _active_loras(lora)
    if hasattr(lora, "get_delta_weight"):
        parts = [lora.get_delta_weight(name).float() for name in names]
    else:  # the layers for GPTQ and AWQ cannot merge
        parts = [
            lora.scaling[n] * lora.lora_B[n].weight.float() @ lora.lora_A[n].weight.float() for n in names
        ]
    return sum(parts[1:], parts[0]).detach() if parts else None
