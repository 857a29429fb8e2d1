import numpy as np
import pytest
import torch

from bisect_hooks.core.arithmetic import approximation_on, measured_matmul
from bisect_hooks.core.formats import round_to
from bisect_hooks.engines.batched.arithmetic import arithmetic_with_triton
from bisect_hooks.engines.torch.arithmetic import arithmetic_on

CUDA, CUBLAS = torch.device("cuda"), torch.backends.cuda.matmul


def test_tf32_is_known_by_the_newer_switch_which_makes_the_older_one_raise():
    assert arithmetic_on(CUDA, "float32") == {"convolution": "tf32"}
    CUBLAS.fp32_precision = "tf32"
    try:
        assert arithmetic_on(CUDA, "float32")["matmul"] == "tf32"
        assert arithmetic_on(torch.device("mps"), "float32") == {}
        with pytest.raises(RuntimeError):
            assert CUBLAS.allow_tf32
    finally:
        CUBLAS.fp32_precision = "none"


def test_sums_in_half_precision_follow_the_switches_of_cublas():
    assert arithmetic_on(CUDA, "bfloat16")["split_sums"] == 16
    CUBLAS.allow_bf16_reduced_precision_reduction, CUBLAS.allow_fp16_accumulation = False, True
    try:
        assert not {"split_sums", "accumulate"} & arithmetic_on(CUDA, "bfloat16").keys()
        assert arithmetic_on(CUDA, "float16")["accumulate"] == "float16"
    finally:
        CUBLAS.allow_bf16_reduced_precision_reduction, CUBLAS.allow_fp16_accumulation = True, False


def test_tritons_kernels_take_tf32_whatever_torch_says(monkeypatch):
    dense, mixture = (arithmetic_with_triton(CUDA, "float32", experts) for experts in (False, True))
    assert (dense["attention_inputs"], dense.get("matmul"), mixture["matmul"]) == ("tf32", None, "tf32")
    assert arithmetic_with_triton(torch.device("cpu"), "float32", True) == {}
    monkeypatch.setenv("TRITON_F32_DEFAULT", "ieee")
    assert arithmetic_with_triton(CUDA, "float32", True) == arithmetic_on(CUDA, "float32")


@pytest.mark.parametrize("format", ["float32", "tf32", "bfloat16"])
def test_what_products_round_to_can_be_measured(format):
    assert measured_matmul(lambda left, right: round_to(left, format) @ round_to(right, format)) == format


def test_bits_that_are_cut_off_are_measured_as_tf32_too():
    def cut(values):
        return (values.view(np.int32) & -(1 << 13)).view(np.float32)

    assert measured_matmul(lambda left, right: cut(left) @ cut(right)) == "tf32"


def test_only_the_older_tpus_approximate():
    kinds = ["TPU v2", "TPU v4", "TPU v5 lite", "TPU v5e", "TPU v5", "TPU v6 lite", "cpu"]
    assert [bool(approximation_on(kind)) for kind in kinds] == [True] * 4 + [False] * 3
