"""Blame needs a witness: a referee that was built from B's files cannot show that A is wrong.

That matters where A's own files are absent or have changed since A was recorded. A referee that the user names is
the standard by their word.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from bisect_cli.explain.differences import config_differences
from bisect_cli.judge.evidence import Evidence
from bisect_cli.judge.faults import Fault
from bisect_cli.judge.results import Finding, Note
from bisect_cli.recording.passes import Passes
from bisect_cli.recording.sources import Source
from bisect_cli.referee.interface import Referee
from bisect_hooks.core.settings import family


def review(
    faults: Sequence[Fault], evidence: Evidence, passes: Passes, referee: Referee, named: bool
) -> tuple[list[Fault], Finding | None, list[Note]]:
    """The faults with only the blame that has a witness, the first fault that both sides share, and any warning."""
    shared = [fault.finding for fault in (*evidence.towers.shared, *evidence.shared.ordered())]
    doubt = None if named else _doubt(passes.a, passes.b, referee, evidence)
    if doubt is None:
        return list(faults), next(iter(shared), None), []
    reviewed = [replace(fault, finding=_without_witness(fault.finding)) for fault in faults]
    if any(found.stage == "weights" for found in shared):
        shared = []  # it is the files that are off, and both sides with them
    elif all(new.finding is old.finding for new, old in zip(reviewed, faults)):
        return reviewed, next(iter(shared), None), []
    message = f"{doubt}, so the referee cannot show that A is wrong. Name A's own model with --referee."
    return reviewed, next(iter(shared), None), [Note(kind="witness", message=message)]


def _doubt(a: Source, b: Source, referee: Referee, evidence: Evidence) -> str | None:
    """Why the referee may not stand for the model that A ran. None if it does."""
    if referee.checkpoint:
        from_a = referee.checkpoint is a.checkpoint
    elif referee.owner is None or referee.owner is a:
        return None
    else:  # an engine of its own, on A's folder if that is here
        from_a = a.folder is not None and str(a.folder) == referee.owner.side.settings["model"]
        releases = [side.description.versions.get("transformers") for side in (a, b, referee.owner)]
        if releases[0] and releases[0] != releases[1] == releases[2]:
            return "The referee ran B's release of transformers, and A ran another"
    if from_a and (a.live or a.files_are_untouched):
        return None
    towers = *evidence.towers.faults, *evidence.towers.shared
    findings = [fault.finding for fault in (*towers, *evidence.faults.ordered(), *evidence.shared.ordered())]
    other_weights = any(found.stage == "weights" and found.side != "b" for found in findings)
    if not other_weights and _same_config(a, b, referee, from_a) and (from_a or _tells_weights(a)):
        return None
    if not a.live and a.folder_has_changed:
        return "The model's config has changed since A was recorded"
    if from_a or (not a.live and a.folder):
        return "The model's files may have changed since A was recorded"
    return "The referee was built from B's model, which is not known to be A's"


def _same_config(a: Source, b: Source, referee: Referee, from_a: bool) -> bool:
    files, theirs, spec = a.description.files, b.description.files, a.description.spec
    if from_a and (files or spec is None):
        return True  # a folder whose config has changed is no longer A's checkpoint
    if files and theirs and files.config == theirs.config:
        return family(a.settings, "config.") == family(b.settings, "config.")
    if spec is None or spec.unsupported or referee.spec is None:
        return False  # then the Spec is not the whole of the config
    return not config_differences(spec, referee.spec)


def _tells_weights(a: Source) -> bool:
    return a.recording is not None and bool(a.recording.manifest.weights)


def _without_witness(found: Finding) -> Finding:
    if found.side not in ("a", "both") or not (found.method == "replay" or found.stage == "weights"):
        return found
    if found.side == "both":
        return found.model_copy(update={"side": "b"})
    # The causes stay true as measurements. Their advice is to mend A.
    causes = [
        cause.model_copy(
            update={
                "evidence": f"Measured against the files that are here now: {cause.evidence}",
                "advice": "Find out how these files differ from those that A ran.",
            }
        )
        for cause in found.causes
    ]
    return found.model_copy(update={"side": None, "causes": causes})
