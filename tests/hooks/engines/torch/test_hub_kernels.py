"""With the real `kernels` package. Its download is replaced, so that a guard that fails reaches no host."""

import pytest
from transformers.integrations import hub_kernels as transformers_own

from bisect_hooks.core.errors import Refusal
from bisect_hooks.engines.torch import hub_kernels


@pytest.fixture
def fetched(monkeypatch):
    asked = []

    def fetch(repository, **options):
        asked.append(repository)
        raise FileNotFoundError(repository)

    hub_kernels.guard({})
    assert transformers_own.get_kernel_hub is hub_kernels._GUARD
    monkeypatch.setattr(hub_kernels._GUARD, "fetch", fetch)
    yield asked
    hub_kernels.guard({})


def test_flash_attention_is_not_fetched_from_the_hub_unasked(tiny, load_torch, fetched):
    with pytest.raises(Refusal, match=r"flash-attn2 here, which is code from the hub.*trust_remote_code"):
        load_torch(tiny("llama"), attention="flash_attention_2")
    assert fetched == []


def test_it_is_fetched_with_the_users_say_so(tiny, load_torch, fetched):
    with pytest.raises(Refusal, match="cannot load"):
        load_torch(tiny("llama"), attention="flash_attention_2", **{"engine_args.trust_remote_code": True})
    assert fetched == ["kernels-community/flash-attn2"]


def test_a_kernel_that_a_model_can_do_without_is_left_out_and_named(fetched):
    assert transformers_own.lazy_load_kernel("deep-gemm", {}) is None
    assert fetched == [] and "deep-gemm" in hub_kernels.notes()[0].message


def test_a_draft_keeps_the_users_say_so(tiny, load_torch, fetched):
    load_torch(tiny("llama"), draft=str(tiny("llama")), **{"engine_args.trust_remote_code": True})
    transformers_own.lazy_load_kernel("deep-gemm", {})  # as a model does in its first pass
    assert len(fetched) == 1 and hub_kernels.notes() == []
