"""The groups of options that commands share. A command takes a group as one parameter."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import typer


def _option(*flags: str, metavar: str | None = None, help: str) -> Any:
    return typer.Option(*flags, metavar=metavar, help=help, show_default=False)


# Values stay text here: `bisect_cli.case` checks them by the same rules as those from a file.
Text = str | None
Texts = list[str] | None

Shared = Annotated[Texts, _option("-s", "--set", metavar="KEY=VALUE", help="A setting. Also after --.")]


@dataclass(frozen=True)
class Sides:
    a: Annotated[
        Text, typer.Argument(metavar="A", help="The trusted side: a model, a file of settings or a trace.")
    ] = None
    b: Annotated[Text, typer.Argument(metavar="B", help="The suspect side. Default: A.")] = None
    only_a: Annotated[Texts, _option("-a", metavar="KEY=VALUE", help="A setting of side A.")] = None
    only_b: Annotated[Texts, _option("-b", metavar="KEY=VALUE", help="A setting of side B.")] = None
    shared: Annotated[
        Texts, _option("-s", "--set", metavar="KEY=VALUE", help="A setting of both sides. Also after --.")
    ] = None


@dataclass(frozen=True)
class Input:
    prompt: Annotated[Texts, _option("-p", "--prompt", metavar="TEXT", help="A request. Repeatable.")] = None
    prompt_file: Annotated[Texts, _option("--prompt-file", metavar="FILE", help="A request, verbatim.")] = (
        None
    )
    prompts: Annotated[
        Texts,
        _option(
            "--prompts", metavar="FILE", help="Requests as an API or a data set has them, or lines of text."
        ),
    ] = None
    field: Annotated[Text, _option("--field", metavar="NAME", help="The field that holds the prompt.")] = None
    request: Annotated[Texts, _option("--request", metavar="JSON", help="One such request.")] = None
    token_ids: Annotated[Texts, _option("--token-ids", metavar="1,2,3", help="A request as token ids.")] = (
        None
    )
    prompt_length: Annotated[
        Texts, _option("--prompt-length", metavar="N", help="A natural prompt of N tokens.")
    ] = None
    image: Annotated[Texts, _option("--image", metavar="FILE", help="An image, for each request.")] = None
    audio: Annotated[Texts, _option("--audio", metavar="FILE", help="A sound, for each request.")] = None
    chat: Annotated[bool, _option("--chat", help="Put each text into the model's chat template.")] = False
    steps: Annotated[Text, _option("--steps", metavar="N", help="New tokens. Default: 16.")] = None
    rows: Annotated[
        Text,
        _option("--rows", metavar="ROWS", help="Prompt positions to check in full: auto, all or 5,100-120."),
    ] = None


@dataclass(frozen=True)
class Verdict:
    threshold: Annotated[
        Text,
        _option("--threshold", metavar="auto|X", help="Allowed relative error. Default: auto, by replay."),
    ] = None
    atol: Annotated[Text, _option("--atol", metavar="X", help="Absolute tolerance, as in allclose.")] = None
    rtol: Annotated[Text, _option("--rtol", metavar="X", help="Relative tolerance, as in allclose.")] = None
    max_kl: Annotated[Text, _option("--max-kl", metavar="X", help="Allowed KL(A || B), in nats.")] = None
    referee: Annotated[Text, _option("--referee", metavar="MODEL", help="Replay on these weights.")] = None
    ignore: Annotated[
        Texts, _option("--ignore", metavar="PATTERN", help="Tensors not to judge, such as 3.attn.")
    ] = None
    require: Annotated[
        Texts, _option("--require", metavar="PATTERN", help="Tensors that must be compared to agree.")
    ] = None


@dataclass(frozen=True)
class Output:
    json: Annotated[Text, _option("--json", metavar="FILE|-", help="The report as JSON, on every exit.")] = (
        None
    )
    markdown: Annotated[Text, _option("--markdown", metavar="FILE|-", help="The report as Markdown.")] = None
    html: Annotated[Text, _option("--html", metavar="FILE", help="The report as one offline page.")] = None
    verbose: Annotated[bool, _option("--verbose", help="Print the whole report, not only its answer.")] = (
        False
    )


@dataclass(frozen=True)
class Results(Output):
    bundle: Annotated[
        Text, _option("--bundle", metavar="FILE.zip", help="A bug report to attach. It holds the prompt.")
    ] = None


@dataclass(frozen=True)
class Sweeps:
    ranges: Annotated[
        Texts,
        _option("--range", metavar="KEY=LOW..HIGH", help="Sweep a setting of B, prompt_length or steps."),
    ] = None
    versions: Annotated[
        Texts, _option("--versions", metavar="PACKAGE=GOOD..BAD", help="Bisect a package's releases on B.")
    ] = None


@dataclass(frozen=True)
class Running:
    timeout: Annotated[Text, _option("--timeout", metavar="SECONDS", help="For each call to a side.")] = None
    repeat: Annotated[Text, _option("--repeat", metavar="N", help="Send a server each request N times.")] = (
        None
    )
    concurrency: Annotated[Text, _option("--concurrency", metavar="N", help="Also send it N at once.")] = None
    trust: Annotated[bool, _option("--trust", help="Obey a file's settings that run code.")] = False
    no_cache: Annotated[bool, _option("--no-cache", help="Reuse no earlier recording.")] = False


DryRun = Annotated[bool, _option("--dry-run", help="Check the case and say what would run.")]


def grouped(command: Callable[..., Any]) -> Callable[..., Any]:
    """Show typer the fields of each dataclass parameter, and hand the command the dataclass."""
    parameters: list[inspect.Parameter] = []
    groups: dict[str, Any] = {}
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
