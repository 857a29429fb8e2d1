import pytest

from bisect_hooks.core.audit import load_audited
from bisect_hooks.core.engine import Engine
from bisect_hooks.core.model_files import unrun_stacks
from bisect_hooks.core.settings import family
from bisect_hooks.core.types import Description

SETTINGS = {"engine": "mine", "env.X": "1", "dtype": "float16", "config.a": 1, "engine_args.b": 2}


class Released(Engine):
    """Written against the first release's interface."""

    def describe(self):
        return Description("mine")

    def run(self, requests, watch, tap):
        return []


@pytest.mark.parametrize(
    ("read", "unread"),
    [
        (lambda settings: "dtype" in settings, "dtype, config.a, engine_args.b."),
        (lambda settings: (settings.get("dtype"), family(settings, "config.")), ": engine_args.b."),
        (lambda settings: settings.copy().pop("engine_args.b"), ": dtype, config.a."),
        (lambda settings: {**settings}, None),
        (dict, None),
    ],
)
def test_the_settings_that_an_engine_never_reads_are_listed(read, unread):
    engine = load_audited(lambda settings: (read(settings), Released())[1], SETTINGS)
    engine.run([], None, None)
    assert [note.message.endswith(unread) for note in engine.describe().notes] == [True] * bool(unread)


def test_a_stack_is_recognised_under_the_name_that_an_engine_gives_it():
    stacks = {"language_model.model.layers": 3, "vision_tower.encoder.layers": 1}
    sizes = {f"{stack}.0.{n}.weight": size for stack, size in stacks.items() for n in "qkvo"}
    (part,) = unrun_stacks(sizes, ["model.language_model.layers.0.q"], 1)
    assert (part.name, part.share) == ("vision_tower.encoder.layers", 0.25)
