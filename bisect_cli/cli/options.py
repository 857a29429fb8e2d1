"""The groups of options that commands share. A command takes a group as one parameter."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import typer


def _options_under(panel: str) -> Callable[..., Any]:
    def option(*flags: str, metavar: str | None = None, help: str) -> Any:
        return typer.Option(*flags, metavar=metavar, help=help, rich_help_panel=panel, show_default=False)

    return option


_setting, _input, _verdict, _output, _running = map(
    _options_under, ("Settings", "Input", "Verdict", "Output", "Running")
)
# Values stay text here: `bisect_cli.case` checks them by the same rules as those from a file.
Text = str | None
Texts = list[str] | None

Shared = Annotated[Texts, _setting("-s", "--set", metavar="KEY=VALUE", help="A setting. Also after --.")]


@dataclass(frozen=True)
class Sides:
    sides: Annotated[
        Texts,
        typer.Argument(
            metavar="A [B]",
            help="The trusted side and the suspect one: each a model, a file of settings or a trace.",
            show_default=False,
        ),
    ] = None
    only_a: Annotated[Texts, _setting("-a", metavar="KEY=VALUE", help="A setting of side A.")] = None
    only_b: Annotated[Texts, _setting("-b", metavar="KEY=VALUE", help="A setting of side B.")] = None
    shared: Annotated[
        Texts, _setting("-s", "--set", metavar="KEY=VALUE", help="A setting of both sides. Also after --.")
    ] = None


@dataclass(frozen=True)
class Input:
    prompt: Annotated[Texts, _input("-p", "--prompt", metavar="TEXT", help="A request. Repeatable.")] = None
    prompt_file: Annotated[Texts, _input("--prompt-file", metavar="FILE", help="A request, verbatim.")] = None
    prompts: Annotated[
        Texts,
        _input(
            "--prompts", metavar="FILE.jsonl", help="A request on each line: text, messages or token_ids."
        ),
    ] = None
    request: Annotated[Texts, _input("--request", metavar="JSON", help="One such line.")] = None
    token_ids: Annotated[Texts, _input("--token-ids", metavar="1,2,3", help="A request as token ids.")] = None
    prompt_length: Annotated[
        Texts, _input("--prompt-length", metavar="N", help="A natural prompt of N tokens.")
    ] = None
    chat: Annotated[bool, _input("--chat", help="Put each text into the model's chat template.")] = False
    steps: Annotated[Text, _input("--steps", metavar="N", help="New tokens. Default: 16.")] = None
    rows: Annotated[
        Text,
        _input("--rows", metavar="ROWS", help="Prompt positions to check in full: auto, all or 5,100-120."),
    ] = None


@dataclass(frozen=True)
class Verdict:
    threshold: Annotated[
        Text,
        _verdict("--threshold", metavar="auto|X", help="Allowed relative error. Default: auto, by replay."),
    ] = None
    atol: Annotated[Text, _verdict("--atol", metavar="X", help="Absolute tolerance, as in allclose.")] = None
    rtol: Annotated[Text, _verdict("--rtol", metavar="X", help="Relative tolerance, as in allclose.")] = None
    max_kl: Annotated[Text, _verdict("--max-kl", metavar="X", help="Allowed KL(A || B), in nats.")] = None
    referee: Annotated[Text, _verdict("--referee", metavar="MODEL", help="Replay on these weights.")] = None
    ignore: Annotated[
        Texts, _verdict("--ignore", metavar="PATTERN", help="Tensors not to judge, such as 3.attn.")
    ] = None
    require: Annotated[
        Texts, _verdict("--require", metavar="PATTERN", help="Tensors that must be compared to agree.")
    ] = None


@dataclass(frozen=True)
class Output:
    json: Annotated[Text, _output("--json", metavar="FILE|-", help="The report as JSON, on every exit.")] = (
        None
    )
    markdown: Annotated[Text, _output("--markdown", metavar="FILE|-", help="The report as Markdown.")] = None
    html: Annotated[Text, _output("--html", metavar="FILE", help="The report as one offline page.")] = None


@dataclass(frozen=True)
class Running:
    timeout: Annotated[Text, _running("--timeout", metavar="SECONDS", help="For each call to a side.")] = None
    trust: Annotated[bool, _running("--trust", help="Obey a file's settings that run code.")] = False
    no_cache: Annotated[bool, _running("--no-cache", help="Reuse no earlier recording.")] = False


DryRun = Annotated[bool, _running("--dry-run", help="Check the case and say what would run.")]


def grouped(command: Callable[..., Any]) -> Callable[..., Any]:
    """Show typer the fields of each dataclass parameter, and hand the command the dataclass."""
    parameters, groups = [], {}
    for name, parameter in inspect.signature(command).parameters.items():
        if dataclasses.is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            parameters += inspect.signature(groups[name]).parameters.values()
        else:
            parameters.append(parameter)

    @functools.wraps(command)
    def expanded(**values: Any) -> Any:
        built = {
            name: group(**{field.name: values.pop(field.name) for field in dataclasses.fields(group)})
            for name, group in groups.items()
        }
        return command(**values, **built)

    keywords = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in parameters]
    expanded.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return expanded
