from tests.conformance import check_engine


def test_the_engine_keeps_every_promise(tiny):
    check_engine({"engine": "torch", "model": str(tiny("llama")), "dtype": "float32"}, tiny("llama"))
