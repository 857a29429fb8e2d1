"""The commands as typer sees them. Each imports its work late, so that `--help` answers at once."""

from typing import Annotated

import typer

from bisect_cli.cli.options import (
    DryRun,
    Input,
    Output,
    Results,
    Running,
    Shared,
    Sides,
    Sweeps,
    Verdict,
    grouped,
)
from bisect_cli.version import __version__

app = typer.Typer(
    name="bisect-cli",
    help="Find the first layer, tensor and token where two configurations of a language model diverge.",
    epilog="Exit status: 0 agree, 1 diverge, 2 wrong command or case file, 125 no verdict, 130 interrupted.",
    context_settings={"help_option_names": ["-h", "--help"]},
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # rich's help takes longer to import than all the rest
)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"bisect-cli {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command(epilog=app.info.epilog, context_settings={"allow_extra_args": True})
@grouped
def run(
    context: typer.Context,
    where: Sides,
    input: Input,
    verdict: Verdict,
    output: Results,
    running: Running,
    dry_run: DryRun = False,
) -> int:
    """Run two sides and name where they first diverge.

    With B left out, both sides start from A. If nothing then differs, A's cached decode is checked against its
    own cache-free pass. `bisect-cli engines NAME` lists the settings.

    \b
    bisect-cli run MODEL -b dtype=bfloat16 -p "The capital of France is"
    bisect-cli run MODEL -a engine=jax -b engine=torch
    bisect-cli run case.toml --json report.json
    """
    from bisect_cli.cli.arguments import comparison_arguments
    from bisect_cli.cli.run import run_command

    arguments = comparison_arguments(context, where, input, verdict, running, dry_run)
    return run_command(context.obj, arguments, output)


@app.command(epilog=app.info.epilog, context_settings={"allow_extra_args": True})
@grouped
def search(
    context: typer.Context,
    where: Sides,
    sweeps: Sweeps,
    input: Input,
    verdict: Verdict,
    output: Results,
    running: Running,
    dry_run: DryRun = False,
) -> int:
    """Find the setting, boundary or release that brings a fault on.

    Of the settings that differ, it finds those that matter and where each number turns bad, and then shrinks
    the input. Run it again to resume after an interruption.

    \b
    bisect-cli search case.toml --markdown bug.md --bundle bug.zip
    bisect-cli search MODEL -b engine=torch --range prompt_length=1..4096
    bisect-cli search MODEL -s engine=torch --versions transformers=4.42.4..4.42.0
    """
    from bisect_cli.cli.arguments import comparison_arguments
    from bisect_cli.cli.run import search_command

    arguments = comparison_arguments(context, where, input, verdict, running, dry_run)
    return search_command(context.obj, arguments, sweeps, output)


@app.command(epilog=app.info.epilog, context_settings={"allow_extra_args": True})
@grouped
def shrink(
    context: typer.Context,
    where: Sides,
    out: Annotated[str, typer.Option("-o", "--out", metavar="FOLDER", help="The new folder to write.")],
    input: Input,
    verdict: Verdict,
    output: Results,
    running: Running,
    random_weights: Annotated[
        bool, typer.Option("--random-weights", help="Use random weights, and the least width too.")
    ] = False,
    dry_run: DryRun = False,
) -> int:
    """Write the smallest checkpoint that has the same fault.

    It keeps the fewest layers, experts and tokens that still fail in the same kind of module for the same cause,
    and writes them to FOLDER with a case.toml.

    \b
    bisect-cli shrink case.toml -o small --random-weights --bundle bug.zip
    """
    from bisect_cli.cli.arguments import comparison_arguments
    from bisect_cli.cli.run import shrink_command

    arguments = comparison_arguments(context, where, input, verdict, running, dry_run)
    return shrink_command(context.obj, arguments, out, random_weights, output)


@app.command()
@grouped
def record(
    context: typer.Context,
    side: Annotated[str, typer.Argument(metavar="SIDE", help="A model or a file of settings.")],
    out: Annotated[str, typer.Option("-o", "--out", metavar="TRACE", help="The folder to write.")],
    follow: Annotated[
        str | None, typer.Option(metavar="TRACE", help="Feed the prompts and tokens of this trace.")
    ] = None,
    table: Annotated[
        str | None, typer.Option(metavar="a|b", help="A case file's table. Default: a, or b with --follow.")
    ] = None,
    shared: Shared = None,
    *,
    input: Input,
    running: Running,
) -> int:
    """Record one side as a trace, to compare later or elsewhere."""
    from bisect_cli.cli.arguments import arguments_of
    from bisect_cli.cli.run import record_command

    arguments = arguments_of(context.obj, Sides(side, shared=shared), input, running, {})
    return record_command(arguments, out, follow, table)


@app.command()
@grouped
def show(
    context: typer.Context,
    path: Annotated[
        str, typer.Argument(metavar="REPORT.json|TRACE|BUNDLE.zip", help="What run or record wrote.")
    ],
    layer: Annotated[int | None, typer.Option(metavar="N", help="Look into this layer.")] = None,
    tensor: Annotated[str | None, typer.Option(metavar="NAME", help="Look into this tensor.")] = None,
    *,
    output: Output,
) -> int:
    """Draw a saved report, a trace or a bundle."""
    from bisect_cli.cli.show import show_command

    return show_command(context.obj, path, layer, tensor, output)


@app.command("import")
def import_arrays(
    folder: Annotated[str, typer.Argument(metavar="FOLDER", help="Holds tokens.json and step-N/NAME.npy.")],
    out: Annotated[str, typer.Option("-o", "--out", metavar="TRACE", help="The folder to write.")],
    names: Annotated[
        str | None, typer.Option(metavar="FILE", help="From file names to ours. Default: FOLDER/names.json.")
    ] = None,
    model: Annotated[
        str | None, typer.Option("--model", metavar="MODEL", help="The checkpoint it was made from.")
    ] = None,
    dtype: Annotated[
        str | None, typer.Option(metavar="FORMAT", help="What the device computed in. Default: as the files.")
    ] = None,
) -> int:
    """Turn a folder of .npy files from a device into a trace."""
    from bisect_cli.cli.import_arrays import import_command

    return import_command(folder, out, names, model, dtype)


@app.command()
def engines(name: Annotated[str | None, typer.Argument(metavar="NAME", help="An engine.")] = None) -> int:
    """List the engines and how to get them, or one engine's settings."""
    from bisect_cli.cli.engines import engines_command

    return engines_command(name)


@app.command()
def cache(clear: Annotated[bool, typer.Option("--clear", help="Delete what is cached.")] = False) -> int:
    """Say where the cache is and how large, or clear it."""
    from bisect_cli.cli.cache import cache_command

    return cache_command(clear)
