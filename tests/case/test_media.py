"""Images, sounds and pairs, as the options, APIs and data sets have them."""

import base64
import json

import pytest

from bisect_cli.case.bodies import Reader, as_request
from bisect_cli.case.build import Arguments, build_case
from bisect_cli.case.command import command_line
from bisect_cli.case.media import read_media
from bisect_cli.case.types import Prompt
from bisect_cli.errors import CaseError
from tests.media import save_picture, save_sound

IMAGE, HI = {"type": "image"}, {"type": "text", "text": "Hi"}


@pytest.fixture(autouse=True)
def cat(folder, monkeypatch):
    monkeypatch.setenv("BISECT_CLI_CACHE", str(folder / "cache"))
    (folder / "model").mkdir()
    save_sound(folder / "a.wav")
    return read_media("image", save_picture(folder / "cat.png"), folder)


def user(*content, **more):
    return {"messages": [{"role": "user", "content": list(content), **more}]}


def case_of(*requests, media=(("image", "cat.png"),), **options):
    return build_case(Arguments("model", requests=requests, media=media, options=options))


def test_each_api_s_way_to_send_an_image_is_the_same_prompt(cat, folder):
    data = base64.b64encode((folder / "cat.png").read_bytes()).decode()
    url = f"data:image/png;base64,{data}"
    for request in (
        user({"type": "image_url", "image_url": {"url": url, "detail": "low"}}, HI),
        user({"type": "input_image", "image_url": (folder / "cat.png").as_uri()}, HI),
        user({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}, HI),
        user({"inlineData": {"mimeType": "image/png", "data": data}}, {"text": "Hi"}),
        user({"type": "image", "path": "cat.png"}, HI),
        user(HI, images=[data]),
        user(IMAGE, HI) | {"images": ["cat.png"]},
        {"image": "cat.png", "conversations": [{"from": "human", "value": "<image>\nHi"}]},
    ):
        (prompt,) = Reader().prompts(request)
        assert prompt.messages == ({"role": "user", "content": [IMAGE, HI]},)
        assert [each.digest for each in prompt.media] == [cat.digest]
        assert Reader().prompts(as_request(prompt)) == [prompt]


def test_a_row_with_a_file_and_no_prompt_is_the_file_alone(cat, write):
    path = write("rows/p.jsonl", json.dumps({"image": "../cat.png", "label": "cat"}))
    (prompt,) = build_case(Arguments("model", prompts_files=[path])).prompts
    assert (prompt, prompt.passed_over) == (Prompt(text="", media=(cat,)), ("label",))


@pytest.mark.parametrize(
    "body",
    [
        {"query": "q", "documents": ["a", {"text": "b"}], "top_n": 1},
        {"query": "q", "texts": ["a", "b"]},
        {"text_1": "q", "text_2": ["a", "b"]},
        {"inputs": {"text": ["q", "q"], "text_pair": ["a", "b"]}},
    ],
)
def test_a_query_makes_a_pair_with_each_document(body):
    prompts = Reader().prompts(body)
    assert prompts == [Prompt(text="q", pair="a"), Prompt(text="q", pair="b")]
    assert Reader().prompts(as_request(prompts[0])) == prompts[:1]


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"image": "https://example.invalid/cat.png"}, "never fetched"),
        ({"image": "//example.invalid/share/cat.png"}, "never fetched"),
        ({"image": "dog.png"}, "dog.png does not exist"),
        ({"image": "a.wav"}, "a.wav is broken, or is no image"),
        ({"image": "data:image/png;base64,aGk="}, "The image data is broken"),
        ({"image": "cat.png", "batch": "x"}, "one request at a time"),
        (user(IMAGE), "names no file"),
        ({"text": ["a", "b"], "text_pair": ["c", "d", "e"]}, "one for each"),
    ],
)
def test_what_cannot_be_read_is_refused(request_, message):
    with pytest.raises(CaseError, match=message):
        case_of(request_, media=())


def test_the_options_go_with_each_prompt_and_choose_torch(cat):
    case = case_of("a", "b")
    assert case.prompts == (Prompt(text="a", media=(cat,)), Prompt(text="b", media=(cat,)))
    assert case.a.settings["engine"] == case.b.settings["engine"] == "torch"
    assert case_of("Hi", chat=True).prompts[0].messages == ({"role": "user", "content": [IMAGE, HI]},)


def test_a_case_file_names_its_image_from_its_own_folder(cat, write):
    path = write("cases/c.toml", 'model = "../model"\n[run]\nimage = "../cat.png"\nprompt = "Hi"')
    assert build_case(Arguments(path)).prompts == (Prompt(text="Hi", media=(cat,)),)


def test_the_printed_command_names_the_files():
    def words(case):
        return " ".join(command_line(case)[5:])

    assert words(case_of("Hi", chat=True)) == "--image ./cat.png -p Hi --chat"
    assert words(case_of(media=[("audio", "a.wav")])) == "--audio ./a.wav"
    mixed = case_of({"text": "a", "image": "cat.png"}, {"text": "q", "text_pair": "b"}, media=())
    assert case_of(*map(json.loads, command_line(mixed)[6::2]), media=()).prompts == mixed.prompts
