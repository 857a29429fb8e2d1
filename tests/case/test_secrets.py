import pytest

from bisect_cli.case.secrets import REDACTED, redact, scrub


@pytest.mark.parametrize(
    "key",
    [
        "env.HF_TOKEN",
        "hf_access_token",
        "api_key",
        "engine_args.apiKey",
        "password",
        "env.AWS_SECRET_ACCESS_KEY",
        "env.PGPASSWORD",
        "engine_args.use_auth_token",
        "engine_args.token",
        "env.AWS_ACCESS_KEY_ID",
    ],
)
def test_a_secret_is_known_by_its_key_at_any_depth(key):
    assert redact({key: "swordfish", "t": {"list": [{key: 1234}]}}) == {
        key: REDACTED,
        "t": {"list": [{key: REDACTED}]},
    }


@pytest.mark.parametrize(
    "key",
    [
        "tokenizer",
        "tokenizer_path",
        "max_tokens",
        "config.bos_token_id",
        "config.num_key_value_heads",
        "config.eos_token",
        "config.num_experts_per_token",
        "env.TOKENIZERS_PARALLELISM",
        "hf_tokenizer",
        "key_proj",
    ],
)
def test_a_models_own_words_are_no_secrets(key):
    assert redact({key: "value"}) == {key: "value"}


def test_tensor_names_are_no_secrets():
    assert redact({"names": {"attention.key": "k"}}) == {"names": {"attention.key": "k"}}


def test_a_secret_is_known_by_its_shape():
    settings = {"url": "https://me:p@ss@example.org/x?sig=abc&n=1", "note": "hf_" + "a" * 34}
    assert redact(settings) == {
        "url": f"https://{REDACTED}@example.org/x?sig={REDACTED}&n=1",
        "note": REDACTED,
    }


def test_a_log_loses_the_values_of_secret_settings_and_nothing_else():
    settings = {"env.MY_TOKEN": "swordfish", "env.PROXY": "http://me:hunter2@example.org", "dtype": "float16"}
    assert scrub("swordfish hunter2 float16 hf_hub_download", settings) == (
        f"{REDACTED} {REDACTED} float16 hf_hub_download"
    )
