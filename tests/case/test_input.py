import pytest

from bisect_cli.case.build import Arguments, build_case
from bisect_cli.case.ids import id_rows
from bisect_cli.case.types import Options, Prompt
from bisect_cli.errors import CaseError

HELLO = ({"role": "user", "content": "Hello"},)


def prompts_of(path, **options):
    return build_case(Arguments("m", prompts_files=[path], options=options)).prompts


@pytest.mark.parametrize(
    "text",
    [
        "1,2,3",
        "[1, 2, 3]",
        " 1 2\n3 ",
        "1,2,3,",
        "tensor([[1, 2, 3]], device='cuda:0')",
        "torch.tensor([1, 2, 3])",
        "array([[1, 2,\n 3]], dtype=int32)",
        "tf.Tensor([[1 2 3]], shape=(1, 3), dtype=int32)",
        "[np.int64(1), np.int64(2), np.int64(3)]",
        "{'input_ids': tensor([[0, 1, 2, 3]]), 'attention_mask': tensor([[0, 1, 1, 1]])}",
    ],
)
def test_ids_are_taken_as_pasted(text):
    assert build_case(Arguments("m", requests=[{"token_ids": text}])).prompts == (
        Prompt(token_ids=(1, 2, 3)),
    )


@pytest.mark.parametrize(
    "value", ["", "1,,2", "1,-2", "1.5", "1,x", "tensor([1, ..., 9])", [True], [1 << 40], [[1], 2]]
)
def test_what_is_no_list_of_ids_is_refused(value):
    with pytest.raises(CaseError, match="(?i)token id"):
        id_rows(value)


def test_a_prompt_file_is_verbatim_but_for_its_byte_order_mark(write):
    path = write("p.txt", " two\r\nlines \n", "utf-16")
    assert build_case(Arguments("m", requests=[{"file": path}])).prompts == (Prompt(text=" two\r\nlines \n"),)


def test_each_line_of_a_prompts_file_is_a_request(write):
    lines = ['{"Text": "a\u2028b", "id": 7, "batch": 1},', "", "# note", '{"token_ids": [4], "series": "s"}']
    lines += ['{"messages": [{"role": "user", "content": "Hello"}], "text": null}']
    assert prompts_of(write("p.jsonl", "\r\n".join(lines), "utf-8-sig")) == (
        Prompt(text="a\u2028b", batch="1"),
        Prompt(token_ids=(4,), series="s"),
        Prompt(messages=HELLO),
    )


def test_a_caller_can_switch_off_the_chat_that_a_case_file_asks_for(write):
    path = write("case.toml", 'model = "m"\n[run]\nchat = true\nprompt = "Hello"')
    assert build_case(Arguments(path)).prompts == (Prompt(messages=HELLO),)
    assert build_case(Arguments(path, options={"chat": False})).prompts == (Prompt(text="Hello"),)


def test_a_json_list_serves_as_a_prompts_file_and_chat_wraps_only_texts(write):
    path = write("p.json", '[\n {"text": "Hello"},\n {"token_ids": [1]}\n]')
    assert prompts_of(path, chat=True) == (Prompt(messages=HELLO), Prompt(token_ids=(1,)))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n", "holds no requests"),
        ('{"text": "a"}\nplain words', "line 2, is not JSON"),
        ('{"text": "a", "token_ids": [1]}', "line 1.*exactly one"),
        ('{"text": "a", "bacth": 1}', "Did you mean batch"),
        ('{"text": ""}', "empty"),
        ('{"text": "\\ud800"}', "not valid Unicode"),
        ('{"messages": [{"content": "a"}]}', "needs a role"),
        ('{"text": "a", "batch": 1, "series": 1}\n{"text": "b", "batch": 1}', "different series"),
    ],
)
def test_a_bad_prompts_file_is_refused_with_its_cause(write, content, message):
    with pytest.raises(CaseError, match=message):
        prompts_of(write("p.jsonl", content))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": "-1"}, "at least 1"),
        ({"steps": 10**9}, "over the limit"),
        ({"threshold": "nan"}, "auto or a number"),
        ({"threshold": "auto", "atol": "1"}, "one of the two"),
        ({"timeout": 0}, "above 0"),
        ({"rows": "9-3"}, "5,100-120"),
        ({"rows": "0-999999999"}, "over the limit"),
        ({"ignore": ["q"], "require": ["q"]}, "both ignored and required"),
        ({"chat": True}, "no prompt is a text"),
    ],
)
def test_senseless_options_are_refused(options, message):
    with pytest.raises(CaseError, match=message):
        build_case(Arguments("m", requests=[[1]], options=options))


def test_the_users_rule_and_prompts_replace_the_files(write):
    path = write("c.toml", "model='m'\nrequests=['old']\n[run]\natol=0.1\nsteps=2")
    options = {"threshold": "auto", "rows": "7,1-3", "ignore": ["q,[1,2].k"]}
    case = build_case(Arguments(path, requests=["new"], options=options))
    assert case.options == Options(steps=2, rows=(1, 2, 3, 7), ignore=("q", "[1,2].k"))
    assert case.prompts == (Prompt(text="new"),)


def test_two_files_with_different_requests_are_refused(write):
    a, b = (write(f"{name}.toml", f"model='m'\nrequests=['{name}']") for name in "ab")
    with pytest.raises(CaseError, match="different requests"):
        build_case(Arguments(a, b))
