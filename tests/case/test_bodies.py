"""Requests as APIs and data sets have them."""

import json

import pytest

from bisect_cli.case.bodies import Reader, as_request
from bisect_cli.case.build import Arguments, build_case
from bisect_cli.case.fields import unused_notes
from bisect_cli.case.types import Prompt
from bisect_cli.errors import CaseError

USER, SYSTEM = {"role": "user", "content": "Hi"}, {"role": "system", "content": "Be brief."}
ANSWER = {"role": "assistant", "content": "Yo"}
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
CALLED = [
    USER,
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "7"},
]
HI, BYE, IDS = Prompt(text="Hi"), Prompt(text="Bye"), Prompt(token_ids=(5, 6))


def chat(*messages, **template_args):
    return Prompt(messages=messages, template_args=template_args or None)


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


SHAPES = {
    "chat with tools": ({"model": "m", "messages": [USER], "tools": [TOOL]}, [chat(USER, tools=[TOOL])]),
    "parts": (
        {"messages": [{"role": "user", "content": parts("a", "b")}]},
        [chat({"role": "user", "content": "a\nb"})],
    ),
    "a call's arguments as text": (
        {
            "messages": [
                USER,
                {
                    "role": "assistant",
                    "content": None,
                    "tool_calls": [CALL | {"function": {"name": "f", "arguments": '{"x": 1}'}}],
                },
                CALLED[2],
            ]
        },
        [chat(*CALLED)],
    ),
    "completions": ({"prompt": ["Hi", "Bye"]}, [HI, BYE]),
    "completions of ids": ({"prompt": [[5, 6], [5, 6]]}, [IDS, IDS]),
    "a batch's line": ({"custom_id": "1", "url": "/v1/x", "body": {"messages": [USER]}}, [chat(USER)]),
    "a log's line": ({"time": "noon", "request": json.dumps({"prompt": "Hi"})}, [HI]),
    "responses": ({"instructions": "Be brief.", "input": "Hi"}, [chat(SYSTEM, USER)]),
    "anthropic": (
        {
            "system": parts("Be brief."),
            "tools": [{"name": "f", "input_schema": {"type": "object"}}],
            "messages": [
                USER,
                {
                    "role": "assistant",
                    "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {"x": 1}}],
                },
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "7"}]},
            ],
        },
        [chat(SYSTEM, *CALLED, tools=[TOOL])],
    ),
    "anthropic's begun answer": (
        {"system": "Be brief.", "max_tokens": 9, "messages": [USER, ANSWER]},
        [chat(SYSTEM, USER, ANSWER, add_generation_prompt=False, continue_final_message=True)],
    ),
    "anthropic's batch": ({"requests": [{"custom_id": "1", "params": {"messages": [USER]}}]}, [chat(USER)]),
    "gemini": ({"contents": [{"role": "user", "parts": [{"text": "Hi"}]}]}, [chat(USER)]),
    "ollama": ({"prompt": "Hi", "system": "Be brief.", "images": []}, [chat(SYSTEM, USER)]),
    "ollama, raw": ({"prompt": "Hi", "system": "Be brief.", "raw": True}, [HI]),
    "vllm": (
        {
            "messages": [USER],
            "add_generation_prompt": False,
            "extra_body": {"chat_template_kwargs": {"Deep": 1}},
        },
        [chat(USER, add_generation_prompt=False, Deep=1)],
    ),
    "vllm's ids": ({"prompt": {"prompt_token_ids": [5, 6]}}, [IDS]),
    "sglang": ({"text": ["Hi", "Bye"], "sampling_params": {"temperature": 1}}, [HI, BYE]),
    "tgi": ({"inputs": "Hi", "parameters": {"max_new_tokens": 4}}, [HI]),
    "sharegpt": (
        [{"id": 1, "conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}]}],
        [chat(USER, ANSWER)],
    ),
    "padding": ({"input_ids": [[0, 5, 6], [5, 6, 0]], "attention_mask": [[0, 1, 1], [1, 1, 0]]}, [IDS, IDS]),
    "a question": ({"question": "Hi", "answer": "Yo", "length": 2, "file": "absent"}, [HI]),
    "an instruction": ({"instruction": "Hi", "input": "", "output": "Yo"}, [HI]),
    "a sole text": ({"id": "a", "sentence": "Hi", "label": 1}, [HI]),
    "bare messages": ([SYSTEM, USER], [chat(SYSTEM, USER)]),
    "bare ids": ([5, 6], [IDS]),
    "rows under a key": ({"version": 1, "data": [{"question": "Hi"}, {"question": "Bye"}]}, [HI, BYE]),
}


def read(path, **more):
    return list(build_case(Arguments("m", prompts_files=[path], **more)).prompts)


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("name", SHAPES)
def test_a_request_is_read_by_its_shape_and_can_be_written_again(write, name, indent):
    request, expected = SHAPES[name]
    assert read(write("sent.json", json.dumps(request, indent=indent))) == expected
    assert [Reader().prompts(as_request(prompt))[0] for prompt in expected] == expected


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("p.txt", "Hi\r\n\r\nBye\r\n", [HI, BYE]),
        ("p.txt", "[INST] Hi\n# Title\n42", [Prompt(text=text) for text in ("[INST] Hi", "# Title", "42")]),
        ("p.txt", '{"text": "Hi"}\n"Bye"', [HI, BYE]),
        ("p.txt", "{'input_ids': tensor([[5, 6]]), 'attention_mask': tensor([[1, 1]])}", [IDS]),
        ("p.json", '{\n  "text": "Hi"\n}\n{\n  "text": "Bye"\n}\n', [HI, BYE]),
        ("p.json", '{"model": "m",\n "prompt": "Hi"}', [HI]),
        ("p.jsonl", f"{json.dumps(SYSTEM)}\n{json.dumps(USER)}", [chat(SYSTEM, USER)]),
        ("p.csv", "id;question;answer\n1;Hi;a, b\n;;\n2;Bye;c\n", [HI, BYE]),
        ("p.yaml", "prompt: Hi\nchat_template_kwargs: {think: false}", [chat(USER, think=False)]),
    ],
)
def test_other_kinds_of_file_are_read(write, name, content, expected):
    assert read(write(name, content)) == expected


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([{"prompt": "Hi", "messages": [USER]}], "in prompt or messages.*--field prompt$"),
        ([{"premise": "a", "claim": "b", "id": "c"}], "in premise or claim"),
        ([{"question": "Hi", "answer": "a"}, {"answer": "b"}], "line 2.*answer or question"),
        ([{"model": "m"}], "has no prompt"),
        (
            [{"messages": [USER | {"content": [{"type": "video_url", "video_url": {}}]}]}],
            "'video_url'.*only text",
        ),
        ([{"text": "Hi", "video_data": "a.mp4"}], "has video_data.*only text"),
        ([{"input_ids": [5, 6], "attention_mask": [1]}], "attention_mask needs"),
        ([{"input_ids": [5, 6], "attention_mask": [0, 0]}], "attention_mask needs"),
        ([{"messages": [USER], "chat_template_kwargs": {"tokenize": True}}], "cannot set tokenize"),
        ([{"messages": [USER], "tools": "all"}], "tools must be a list"),
    ],
)
def test_what_cannot_be_told_or_compared_is_refused(write, lines, message):
    with pytest.raises(CaseError, match=message):
        read(write("p.jsonl", "\n".join(map(json.dumps, lines))))


def test_field_chooses_the_prompt_in_a_prompts_file_and_in_a_case_files_requests(write):
    path = write("p.jsonl", json.dumps({"body": {"prompt": "Hi", "messages": [USER], "turns": ["a", "Bye"]}}))
    assert [read(path, field=field)[0] for field in ("prompt", "Messages", "turns.1")] == [
        HI,
        chat(USER),
        BYE,
    ]
    case = write("c.toml", "model = 'm'\nrequests = 'p.jsonl'\nrun.field = 'prompt'")
    assert build_case(Arguments(case)).prompts == (HI,)
    assert build_case(Arguments(case, field="messages")).prompts == (chat(USER),)
    with pytest.raises(CaseError, match="no field 'absent'"):
        read(path, field="absent")
    with pytest.raises(CaseError, match="Add --prompts"):
        build_case(Arguments("m", requests=["Hi"], field="prompt"))


def test_every_field_that_is_not_used_is_listed():
    request = {"model": "m", "prompt": "Hi", "temperature": 0.7, "top_p": 1, "stop": ["."], "mine": 1}
    request["options"] = {"num_predict": 5, "novel": 2}
    prompts = Reader().prompts(request) + Reader().prompts({"input_ids": [5], "tools": [TOOL], "model": "m"})
    notes = {kind: sentence.partition(": ")[2] for kind, sentence in unused_notes(prompts)}
    assert notes == {
        "request_fields": "temperature, stop, options.novel, tools.",
        "passed_over": "model, top_p, mine, options.num_predict.",
    }
