import contextlib
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from bisect_cli.case.build import Arguments, build_case
from bisect_cli.case.types import Case, Options, Prompt, Side
from bisect_cli.errors import CaseError

SHARED = {"engine": "jax", "model": "org/m"}
EXPECTED = Case(
    Side("a", SHARED),
    Side("b", SHARED | {"dtype": "bfloat16", "config.rope.factor": 0.001}),
    (Prompt(text="café"), Prompt(text="no"), Prompt(token_ids=(1, 2))),
    Options(steps=4, max_kl=0.001, cache=False),
)
FILES = {
    "case.toml": """model = "org/m"
requests = ["café", "no", {token_ids = "[1, 2]"}]
[B]
DTYPE = "BF16"
config.rope.factor = 1e-3
[run]
steps = "4"
max-kl = 1e-3
no-cache = "yes"
""",
    "CASE.YAML": """---
Model: org/m  # a comment
a:
b:
  <<: &half {dtype: bf16}
  config: {rope: {factor: 1e-3}}
run: {steps: 4, max_kl: 1e-3, cache: off}
requests: [café, {text: no}, [1, 2]]
""",
    "case.json": """{ // a comment
"model": "org/m", "b.dtype": "bf16", "b": {"config.rope.factor": 1e-3},
"run": {"steps": 4.0, "maxKl": "1e-3", "cache": false,},
"requests": ["café", "no", {"token_ids": [1, 2]},], }
""",
}
ALIAS_BOMB = "k0: &k0 [x, x]\n" + "".join(f"k{n}: &k{n} [{f'*k{n - 1}, ' * 9}]\n" for n in range(1, 12))


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("encoding", "end"),
    [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-be", "\r"), ("utf-32", "\n")],
)
def test_a_case_file_means_the_same_however_it_is_saved(write, name, encoding, end):
    assert build_case(Arguments(write(name, FILES[name].replace("\n", end), encoding))) == EXPECTED


def test_a_file_pasted_from_a_web_page_keeps_its_meaning(write):
    pasted = (
        "```yaml\n" + FILES["CASE.YAML"].replace("  ", "\xa0\xa0").replace("Model: ", "Model:\xa0") + "```\n"
    )
    assert build_case(Arguments(write("case.yaml", pasted.replace("\xa0\xa0#", " #")))) == EXPECTED


def test_a_long_json_file_may_have_comments_and_trailing_commas_too(write):
    text = '{"model": "m", /* a\n" */ "requests": ["a // b,] \\"", [' + "7, " * 50_000 + "],], // end\n}"
    assert build_case(Arguments(write("c.json", text))).prompts == (
        Prompt(text='a // b,] "'),
        Prompt(token_ids=(7,) * 50_000),
    )


BAD_FILES = [
    ("c.toml", "model = m", "needs quotes"),
    ("c.toml", "", "no table of settings"),
    ("c.toml", "model = 'caf\xe9'".encode("cp1252"), "Save it as UTF-8"),
    ("c.toml", "model='m'\nsteps=3", "belongs under run"),
    ("c.toml", "model='m'\n[run]\nstep=3", "Did you mean steps"),
    ("c.toml", "model='m'\n[run]\ntrust=true", "on the command line"),
    ("c.toml", "model='m'\ndtype='half'\nDTYPE='bf16'", "set twice"),
    ("c.toml", "x=" + "[" * 5000, "deeper than the limit"),
    ("c.toml", "#" * (2 << 20), "limit of 1 MB"),
    ("c.json", '{"model": "m", "model": "n"}', "twice"),
    ("c.json", '{"b": {"dtype": "half"}, /* } */ b: {}}', "sets b twice"),
    ("c.json", "", "it is empty"),
    ("c.json", '{"model": "m"\n"dtype": 1}', "line 2"),
    ("c.json", "[" * 100_000, "deeper than the limit"),
    ("config.json", '{"model_type": "llama"}', "Give its folder"),
    ("c.yaml", "b:\n\tdtype: half", "not tabs"),
    ("c.yaml", "model: !!python/name:os.getcwd ''", "Use plain values"),
    ("c.yaml", "model: &m [*m]", "deeper than the limit"),
    ("c.yaml", ALIAS_BOMB, "limit of 500,000 values"),
    ("c.yaml", "model: m\nb: [1]", "must be a table"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD_FILES, ids=[row[2] for row in BAD_FILES])
def test_a_bad_file_is_refused_with_its_cause(write, name, content, message):
    with pytest.raises(CaseError, match=message):
        build_case(Arguments(write(name, content)))


KEYS = "model engine a b run requests names env config dtype text token_ids messages steps rows ignore file"
DATA = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=6),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=3)
    ),
    max_leaves=8,
)


@settings(max_examples=150, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.dictionaries(st.sampled_from(KEYS.split()[:10]), DATA, max_size=2))
def test_any_document_gives_a_case_or_a_case_error(write, document):
    with contextlib.suppress(CaseError):
        case = build_case(Arguments(write("c.json", json.dumps({"model": "m"} | document)), trust=True))
        json.dumps(dict(case.b.settings), allow_nan=False)
        assert case.b.settings["engine"] == "jax"
