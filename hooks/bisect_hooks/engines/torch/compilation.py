"""torch.compile, by the setting or in a patch.

A hook inside compiled code would be traced, and change what is compiled. So a watched run is never compiled, and an
unwatched one is compiled exactly as deployed, with our two hooks outside it.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial, wraps
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch

from bisect_hooks.core.compiled import Compiled, Compiling
from bisect_hooks.core.errors import Refusal, first_line
from bisect_hooks.core.types import Description, Note
from bisect_hooks.engines.torch.generation import Generation
from bisect_hooks.engines.torch.graphs import Inspection
from bisect_hooks.engines.torch.layout import Layout
from bisect_hooks.engines.torch.state import substituted

_CALL = "_compiled_call_impl"  # where a module has one, a call of the module goes to it
_UNSEEN = Note(
    "compile",
    "The layers ran uncompiled. The compiled run was checked by its output and any cache, "
    "so a miscompiled value that moves neither by more than rounding does is not seen.",
)


class _Wrapper(NamedTuple):
    """What torch.compile returned for a module, and where a patch put it."""

    parent: torch.nn.Module
    name: str
    compiled: Any


class Compilation:
    def __init__(self, patched: bool = False) -> None:
        self._patched = patched
        self._notes: tuple[Note, ...] = ()
        self._options: dict[str, Any] | None = None  # of the first call of torch.compile
        self._graphs_before = 0
        self._wrappers: list[_Wrapper] = []
        self._inspection: Inspection | None = None

    @property
    def is_on(self) -> bool:
        return self._options is not None

    def described(self, description: Description) -> Description:
        if not self.is_on:
            return description
        return replace(
            description, compiled=True, disturbed=True, notes=(*description.notes, *self._notes, _UNSEEN)
        )

    @contextmanager
    def noticing(self, then: Callable[[], object] = lambda: None) -> Iterator[None]:
        """A compiled function may be kept anywhere, so it is the call of torch.compile that we look for."""
        original = torch.compile

        @wraps(original)
        def noticed(model: Any = None, **options: Any) -> Any:
            if not self.is_on and not _is_a_librarys_kernel(sys._getframe(1)):
                self._begin(options)
                then()
            return original(model, **options)

        with substituted(vars(torch), "compile", noticed):
            yield

    def prepare(self, model: Any, setting: object) -> Any:
        """The model to run. torch's wrappers are set aside until needed, so that modules keep their paths."""
        if self.is_on:
            model = self._unwrapped(model)
        if setting not in (None, False):
            backend = _backend(setting)
            with self.noticing():
                model.compile(backend=backend)
        return model

    def enter(
        self, stack: ExitStack, model: Any, layout: Layout, generation: Generation, asked: Compiling | None
    ) -> torch.nn.Module:
        """For one run, which is not compiled if `asked` is None. Returns the module on which to hook its passes."""
        uncompiled = partial(_uncompiled, stack)
        if not self.is_on:
            if self._patched:  # it may compile on first use
                stack.enter_context(self.noticing(uncompiled if asked is None else lambda: None))
            return model
        if asked is None:
            uncompiled()
            return model
        stack.enter_context(_refusing_failures())
        if asked.only is not None:
            uncompiled()
            self._compile_alone(stack, model.get_submodule(asked.only), asked.how == "traced")
            return model
        if asked.how == "off":
            uncompiled()
        elif asked.how == "traced":
            stack.enter_context(torch.compiler.set_stance(force_backend="eager"))
        elif asked.how == "inspected":
            self._inspection = self._inspection or Inspection(model, layout, asked)
            self._inspection.install(stack, generation)
        self._put_wrappers_back(stack)
        outside = _Outside(getattr(model, _CALL) or model._call_impl)
        stack.enter_context(substituted(vars(model), _CALL, outside))
        if inspection := self._inspection:  # after a pass with a fault, there is no need to compile more
            outside.register_forward_pre_hook(lambda *_: uncompiled() if inspection.wrong else None)
        return outside

    def enter_encoder(self, stack: ExitStack, watched: bool) -> None:
        """For one run of a model with no decoder, on which an unwatched run needs no hook."""
        if not self.is_on:
            if self._patched:  # it may compile on first use
                stack.enter_context(self.noticing(partial(_uncompiled, stack) if watched else lambda: None))
        elif watched:
            _uncompiled(stack)
        else:
            stack.enter_context(_refusing_failures())
            self._put_wrappers_back(stack)

    @contextmanager
    def probing(self, asked: Compiling, folder: Path) -> Iterator[None]:
        """A trial neither uses the deployed graphs, nor leaves its own behind."""
        is_trial = asked.how in ("traced", "inspected") or asked.only is not None
        forget = torch.compiler.reset if is_trial else lambda: None
        forget()
        try:
            yield
            found, graphs = self._inspection, _graphs_so_far() - self._graphs_before
            compiled = Compiled(graphs, found.parts, tuple(found.wrong)) if found else Compiled(graphs)
            compiled.write(folder)
        finally:
            self._inspection = None
            forget()

    def _put_wrappers_back(self, stack: ExitStack) -> None:
        for parent, name, wrapper in self._wrappers:
            stack.callback(setattr, parent, name, getattr(parent, name))
            setattr(parent, name, wrapper)

    def _begin(self, options: dict[str, Any]) -> None:
        if not hasattr(torch.compiler, "set_stance"):
            raise Refusal(
                f"A compiled model cannot be watched in torch {torch.__version__}. Use 2.6 or later."
            )
        torch.compiler.reset()  # other models' graphs would count towards the limit on recompiling
        self._options, self._graphs_before = options, _graphs_so_far()

    def _unwrapped(self, model: Any) -> Any:
        if isinstance(model, torch._dynamo.OptimizedModule):
            model, compile_ = model._orig_mod, model.dynamo_ctx
            setattr(model, _CALL, compile_(model._call_impl))
            message = (
                "The patch returns torch.compile(model), whose own generate would run uncompiled. "
                "Here each pass ran compiled, as after model.compile()."
            )
            self._notes = (Note("compile", message),)
        for parent in list(model.modules()):
            for name, child in list(parent._modules.items()):
                if isinstance(child, torch._dynamo.OptimizedModule):
                    self._wrappers.append(_Wrapper(parent, name, child))
                    setattr(parent, name, child._orig_mod)
        return model

    def _compile_alone(self, stack: ExitStack, module: Any, only_traced: bool) -> None:
        options = {"backend": "eager"} if only_traced else self._options or {}
        # Through a function of ours, since torch compiles none of its own modules at the top.
        compiled = torch.compile(lambda *args, **kwargs: module._call_impl(*args, **kwargs), **options)

        def call(*args: Any, **kwargs: Any) -> Any:
            with torch.compiler.set_stance("default"):
                return compiled(*args, **kwargs)

        stack.enter_context(substituted(vars(module), _CALL, call))


class _Outside(torch.nn.Module):
    """Its hooks run before and after the model's, which are compiled with the model."""

    def __init__(self, call: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = call


def _is_a_librarys_kernel(caller: FrameType) -> bool:
    """Such as flex attention, or what a library compiles as it is imported. No module runs inside those."""
    at_import = caller.f_code.co_name == "<module>" and "-packages" in caller.f_code.co_filename
    return at_import or caller.f_globals.get("__name__", "").startswith(
        ("transformers.", "torch.nn.attention.")
    )


def _uncompiled(stack: ExitStack) -> None:
    stack.enter_context(torch.compiler.set_stance("force_eager"))


def _backend(setting: object) -> str:
    if setting is True:
        return "inductor"
    if setting not in torch.compiler.list_backends(exclude_tags=()):
        raise Refusal(
            f"torch.compile has no backend {setting}. Use compile=true, inductor, aot_eager or eager."
        )
    return str(setting)


def _graphs_so_far() -> int:
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


@contextmanager
def _refusing_failures() -> Iterator[None]:
    try:
        yield
    except torch._dynamo.exc.TorchDynamoException as error:
        reason = first_line(getattr(error, "inner_exception", None) or error)
        raise Refusal(
            f"torch.compile cannot compile this model: {reason.rstrip('.')}. "
            "Try another backend, such as compile=aot_eager, or compile less of it."
        ) from error
