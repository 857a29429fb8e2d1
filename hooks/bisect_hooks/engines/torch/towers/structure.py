"""Which modules of a model are its decoder, and which its towers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import nn

from bisect_hooks.core.names import is_within

_CONTAINERS = (nn.ModuleList, nn.ModuleDict)


@dataclass(frozen=True)
class Part:
    """A module of a tower."""

    path: str
    module: nn.Module
    caller: str  # the path of the module whose code makes its inputs
    # Its layer, or the outermost module round it that holds no layers; None if it holds some.
    unit: str | None
    layer: int | None  # the number of its layer, within that layer's stack
    in_convolutions: bool = False  # its unit has some, so a tensor of four axes has its channels first
    # A projection in the decoder, which counts only when given the encoder's output.
    reads_encoder: bool = False

    @property
    def is_layer(self) -> bool:
        return self.layer is not None and self.unit == self.path and not self.reads_encoder


@dataclass(frozen=True)
class Towers:
    roots: tuple[str, ...]  # "" for a model that has no decoder
    parts: tuple[Part, ...]
    decoder: Part | None = None

    def parameters(self) -> dict[str, nn.Parameter]:
        """By path."""
        return {
            name: parameter
            for part in self.parts
            if part.path in self.roots
            for name, parameter in part.module.named_parameters(prefix=part.path)
        }


def is_bare_container(module: nn.Module) -> bool:
    """A list or table of modules that is never called itself."""
    return isinstance(module, _CONTAINERS) and "forward" not in vars(type(module))


def caller_of(path: str, modules: Mapping[str, nn.Module]) -> str:
    """The nearest module round this one that has code of its own."""
    path = path.rpartition(".")[0]
    while isinstance(modules.get(path), _CONTAINERS):
        path = path.rpartition(".")[0]
    return path


def has_encoder(model: Any) -> bool:
    return config_has_encoder(model.config)


def config_has_encoder(config: Any) -> bool:
    return bool(getattr(config, "is_encoder_decoder", False))


def decoder_path(model: Any) -> str | None:
    """Of a generative model that has towers too: the module that holds the decoder's layers."""
    paths = {module: path for path, module in model.named_modules()}
    if has_encoder(model):
        decoder = model.get_decoder()
        # It may be a whole language model, with its head.
        return paths.get(decoder if _head_of(decoder) is None else _trunk_of(decoder))
    if getattr(model.config, "text_config", None) is None:
        return None
    return paths.get(_trunk_of(model))


def tower_roots(model: Any) -> tuple[str, ...]:
    """Of a generative model: the outermost modules beside the decoder, but for its table of tokens and its head."""
    decoder = decoder_path(model)
    if not decoder:
        return ()
    modules, head, table = dict(model.named_modules()), _head_of(model), _table_of(model)
    roots: list[str] = []
    for path, module in modules.items():
        if is_within(decoder, path) or is_within(path, decoder) or isinstance(module, _CONTAINERS):
            continue
        if (
            module is not table
            and head not in module.modules()
            and not any(is_within(path, r) for r in roots)
        ):
            roots.append(path)
    return tuple(roots)


def find_towers(model: Any, generates: bool) -> Towers:
    modules = dict(model.named_modules(remove_duplicate=False))
    if not generates:
        return Towers(("",), tuple(_parts(modules, "")))
    roots, decoder = tower_roots(model), decoder_path(model)
    if not roots or not decoder:
        return Towers((), ())
    parts = [part for root in roots for part in _parts(modules, root)]
    table = _table_of(model)
    for part in _parts(modules, decoder):
        if has_encoder(model) and isinstance(part.module, nn.Linear):
            parts.append(Part(part.path, part.module, part.caller, part.path, part.layer, reads_encoder=True))
        elif not has_encoder(model) and part.module is table:  # it runs before the merge, outside the decoder
            parts.append(Part(part.path, table, part.caller, part.path, None))
    return Towers(
        roots, tuple(parts), Part(decoder, modules[decoder], caller_of(decoder, modules), None, None)
    )


def _parts(modules: Mapping[str, nn.Module], root: str) -> Iterator[Part]:
    stack: str | None = None  # the path of the latest list of layers
    unit: Part | None = None  # that the modules now being listed lie in
    for path, module in modules.items():
        if not is_within(path, root) or "parametrizations" in path.split("."):
            continue
        if unit and not is_within(path, unit.path):
            unit = None
        if is_bare_container(module):
            if unit is None and _is_stack(module):
                stack = path
        elif unit is not None:
            if not isinstance(module, nn.Dropout | nn.Identity) or module.training:
                yield Part(
                    path, module, caller_of(path, modules), unit.path, unit.layer, unit.in_convolutions
                )
        elif path.rpartition(".")[0] != stack and (not path or any(map(_is_stack, module.modules()))):
            # It holds layers, which are the units.
            yield Part(path, module, caller_of(path, modules), None, None, _has_convolutions(module))
        else:
            outer, _, name = path.rpartition(".")
            layer = int(name) if outer == stack and name.isdecimal() else None
            unit = Part(path, module, caller_of(path, modules), path, layer, _has_convolutions(module))
            yield unit


def _is_stack(module: nn.Module) -> bool:
    """A list of layers, and not one of bare projections or norms."""
    return isinstance(module, nn.ModuleList) and any(next(each.children(), None) for each in module)


def _has_convolutions(module: nn.Module) -> bool:
    return any(isinstance(inner, nn.Conv2d) for inner in module.modules())


def _trunk_of(model: Any) -> nn.Module | None:
    """The innermost module that holds both the table of tokens and a stack of layers."""
    table = _table_of(model)
    path = next((path for path, module in model.named_modules() if module is table), "")
    while path := path.rpartition(".")[0]:
        if any(map(_is_stack, model.get_submodule(path).modules())):
            return model.get_submodule(path)
    return None


def _head_of(model: Any) -> nn.Module | None:
    return model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None


def _table_of(model: Any) -> nn.Module | None:
    with suppress(NotImplementedError, AttributeError):
        return model.get_input_embeddings()
    return None
