import shlex

import pytest

from bisect_cli.case.build import Arguments, build_alone, build_case
from bisect_cli.case.command import command_line
from bisect_cli.errors import CaseError

URL, MODEL = "http://127.0.0.1:8000/v1", "org/model"
SERVER = {"engine": "server", "url": URL}


@pytest.fixture(autouse=True)
def real_engines(monkeypatch):
    monkeypatch.undo()


@pytest.mark.parametrize(
    "arguments",
    [
        Arguments(MODEL, URL),
        Arguments(MODEL, URL, shared=["engine=torch", "dtype=float32", "attention=eager"]),
        Arguments(MODEL, only_b=[f"url={URL}"]),
        Arguments(MODEL, only_b=["engine=server", f"model={URL}"]),
        Arguments(MODEL, {"url": URL}),
    ],
)
def test_an_address_makes_a_side_a_server_whatever_the_sides_share(arguments):
    case = build_case(arguments)
    assert case.b.settings == SERVER and case.a.settings["model"] == MODEL


def test_the_printed_command_has_the_address_as_a_side():
    case = build_case(
        Arguments(MODEL, URL, only_b=["format=Q8_0"], options={"repeat": "5", "concurrency": "2"})
    )
    assert (
        shlex.join(command_line(case))
        == f"bisect-cli run {MODEL} {URL} -b format=Q8_0 --repeat 5 --concurrency 2"
    )


@pytest.mark.parametrize("line", [f'url = "{URL}"', f'model = "{URL}"'])
def test_an_address_from_a_file_needs_trust(tmp_path, line):
    file = tmp_path / "case.toml"
    file.write_text(f'model = "{MODEL}"\n[b]\n{line}\n')
    with pytest.raises(CaseError, match="--trust"):
        build_case(Arguments(file))
    assert build_case(Arguments(file, trust=True)).b.settings == SERVER


def test_a_file_cannot_choose_the_key_for_the_users_address(tmp_path):
    file = tmp_path / "case.toml"
    file.write_text(f'model = "{MODEL}"\n[b]\napi_key_env = "HOME"\n')
    with pytest.raises(CaseError, match="--trust"):
        build_case(Arguments(file, only_b=[f"url={URL}"]))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (Arguments("http://me:hunter2@127.0.0.1"), "login"),
        (Arguments("http://127.0.0.1/?k=hunter2"), "query"),
        (Arguments("http://"), "a host"),
        (Arguments("http://127.0.0.1:99999"), "a host"),
        (Arguments(MODEL, only_b=["engine=server"]), "needs an address"),
        (Arguments(URL, shared=["api_key_env=hunter2"]), "is not set"),
        (Arguments(URL, shared=["format=tiny"]), "is not known"),
        (Arguments(MODEL, URL, only_b=["dtype=float16"]), "where the server starts"),
        (Arguments(MODEL, URL, options={"atol": 1}), "shows none"),
        (Arguments(MODEL, options={"repeat": 2}), "server's address"),
        (Arguments(URL, options={"concurrency": 0}), "concurrency"),
    ],
)
def test_a_wrong_case_is_refused_before_any_request(arguments, words):
    with pytest.raises(CaseError, match=words) as refusal:
        build_case(arguments)
    assert "hunter2" not in str(refusal.value)


def test_a_server_cannot_be_recorded():
    with pytest.raises(CaseError, match="cannot be recorded"):
        build_alone(Arguments(URL), "a")
