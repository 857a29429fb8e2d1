"""A `MaxEngine` with its parameters loaded, on releases built on Flax NNX and on Linen."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from flax import nnx

from bisect_hooks.core.errors import Refusal
from bisect_hooks.engines.maxtext.config import reason


@dataclass(frozen=True)
class Loaded:
    engine: Any
    params: Any  # as the engine's methods take them

    @property
    def tree(self) -> dict[str, Any]:
        """The parameters as nested dicts of arrays."""
        return nnx.to_pure_dict(self.params) if isinstance(self.params, nnx.State) else self.params["params"]


def load_engine(config: Any, tree: dict[str, Any] | None) -> Loaded:
    """With no `tree`, MaxText loads what its config names: an Orbax checkpoint, or random weights."""
    from maxtext.inference.maxengine import maxengine

    _let_jit_return(maxengine.engine_api.ResultTokens)
    # As MaxText's own decode program does.
    jax.config.update("jax_default_prng_impl", "unsafe_rbg")
    if not getattr(config, "shardy", True):
        jax.config.update("jax_use_shardy_partitioner", False)
    try:
        engine = maxengine.MaxEngine(config)
        if tree is None:
            return Loaded(engine, engine.load_params())
        if not isinstance(engine.model, nnx.Module):
            return Loaded(engine, engine.load_params(params={"params": tree}))
        state = nnx.state(engine.model, nnx.Param)
        nnx.replace_by_pure_dict(state, tree)
        with mock.patch.object(maxengine.maxtext_utils_nnx, "create_nnx_sharded_model", _without_weights):
            return Loaded(engine, engine.load_params(params=state))
    except (ValueError, AssertionError, OSError, KeyError, NotImplementedError) as error:
        source = f" from {config.load_parameters_path}" if config.load_parameters_path else ""
        raise Refusal(f"MaxText cannot load the model{source} with these settings: {reason(error)}") from None


def _without_weights(abstract: Any, *arguments: Any, **options: Any) -> Any:
    """In place of a random model, which `load_params` compiles and fills only for its dropout generators."""

    def blank(leaf: Any) -> Any:
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return jnp.broadcast_to(jax.random.key(0), leaf.shape)
        return jnp.zeros(leaf.shape, leaf.dtype)

    graph, weights, caches, generators = nnx.split(abstract, nnx.Param, nnx.Cache, ...)
    return nnx.merge(graph, weights, caches, jax.tree.map(blank, generators))


def _let_jit_return(result: type) -> None:
    """Without JetStream, MaxText's jitted functions return a stand-in that JAX cannot take apart."""
    if not hasattr(result, "__dataclass_fields__"):
        jax.tree_util.register_pytree_node(
            result, lambda tokens: ((tokens.data,), None), lambda _, leaves: result(data=leaves[0])
        )
