"""Compares two programs: two commands, or one command in two revisions."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace

from ...analysis.baseline import despite, explain_edit, notes_on_names
from ...analysis.compare import Difference, differences
from ...model.findings import Finding, Report, Verdict
from ...model.platforms import IMPORTS_VARIABLE
from ...model.wording import listed, where_in_words
from ...runs.environment import require_program
from ...runs.imports import bypassed, folders_blamed, read_imports, strays
from ...runs.launch import Launcher, Setup
from ...runs.revisions import Tree, open_revisions
from ..arms import Arm, Incomplete, repeat, require_same_ranks, start
from ..locate import contrast_traced
from ..reports import report_of
from ..request import Request
from .against import joining_notes, judge_run
from .duel import Duel, settle
from .recorded import Baseline, excerpt_for

_LISTS_IMPORTS = {IMPORTS_VARIABLE: "1"}
# The links to the user's .venv and .git must not be written through.
_IN_AN_EXPORT = {"UV_NO_SYNC": "1", "GIT_OPTIONAL_LOCKS": "0"}
_BUILT = (".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".pyx", ".rs", ".lock", "requirements.txt", "setup.py")


def compare_commands(launcher: Launcher, request: Request, baseline: Baseline | None) -> Report:
    require_program(request.versus[0], str(launcher.store.working_directory))
    old = Arm("the --versus command", "versus", Setup(request.versus, variables=_LISTS_IMPORTS, signs=True))
    new = Arm("the main command", "main", Setup(variables=_LISTS_IMPORTS, signs=True))
    imports = [read_imports(start(launcher, arm, request.steps, number)) for number, arm in enumerate((old, new))]
    report = _compare(launcher, request, old, new, baseline)
    if report.verdict is Verdict.SAME and (passed_over := next(bypassed(*imports), None)):
        summary = "Both commands imported {}, and neither {}, so their agreement proves nothing.".format(*passed_over)
        advice = (
            "The package seems to be installed. Compare two commits with --revisions, or put each checkout on its own "
            "path: sh -c 'PYTHONPATH=FOLDER:$PYTHONPATH python ...'"
        )
        raise Incomplete(Finding("environment", summary, advice=advice))
    return report


def compare_revisions(launcher: Launcher, request: Request, baseline: Baseline | None) -> Report:
    here = str(launcher.store.working_directory)
    scripts = [word for word in request.command if word.endswith((".py", ".sh"))]
    with open_revisions(request.revisions, here, scripts) as trees:
        changed = trees[0].changed | trees[1].changed
        old, new = (_start_in(launcher, request, tree, changed, number) for number, tree in enumerate(trees))
        report = _compare(launcher, request, old, new, baseline)
    if report.verdict is Verdict.SAME and (built := sorted(path for path in changed if path.endswith(_BUILT))):
        note = f"Nothing was built or installed, so changes in {listed(built)} may have had no effect."
        return replace(report, notes=(*report.notes, note))
    return report


def _start_in(launcher: Launcher, request: Request, tree: Tree, changed: frozenset[str], number: int) -> Arm:
    """If the run imports another copy of the project, it is made again with the tree ahead on Python's path."""
    path = [tree.inside(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    for folder in (side := ("old", "new")[number], f"{side}-on-path"):
        arm = _arm_in(tree, folder, request.command, str(launcher.store.working_directory), path)
        try:
            start(launcher, arm, request.steps, number)
        except Incomplete:
            # A script may fail on a package of another revision before its first step, and list no imports.
            if folder != side or not arm.runs or not (roots := folders_blamed(tree, arm.run.output)):
                raise
            path = [*roots, *path]
            continue
        if not (astray := strays(tree, read_imports(arm.run), changed)):
            return arm
        launcher.progress.say(f"That run imported {min(astray)}, which is not of {tree.name}.")
        path = [*dict.fromkeys(astray.values()), *path]
    summary = f"The run of {tree.name} imported {min(astray)} in place of its own, even with its folder on PYTHONPATH."
    advice = (
        "Remove absolute paths into the repository from the command and from sys.path. Or check the revision out and "
        "install it elsewhere, and compare with --versus."
    )
    raise Incomplete(Finding("environment", summary, advice=advice))


def _arm_in(tree: Tree, folder: str, command: Sequence[str], here: str, path: Sequence[str]) -> Arm:
    variables = _LISTS_IMPORTS | ({"PYTHONPATH": os.pathsep.join(path)} if path else {})
    if tree.root == tree.top:
        return Arm(tree.name, folder, Setup(variables=variables, signs=True))
    directory = tree.root + here.removeprefix(tree.top)
    words = ["=".join(map(tree.inside, word.split("="))) for word in command]
    setup = Setup(words, directory, variables | _IN_AN_EXPORT | {"PWD": directory}, signs=True)
    return Arm(tree.name, folder, setup, tree.root)


def _compare(launcher: Launcher, request: Request, old: Arm, new: Arm, baseline: Baseline | None) -> Report:
    names, base = (old.name, new.name), str(launcher.store.working_directory)
    require_same_ranks(old.run.trainers, new.run.trainers, names)

    def locate(found: Sequence[Difference]) -> Finding:
        return contrast_traced(found, base, names)

    duel = Duel(old, new, locate, lambda finding: explain_edit(old.run.lead.platform, new.run.lead.platform, finding))
    if (step := duel.step) is None:
        return judge_run(launcher, request, baseline, new) if baseline else _same(launcher, request, old, new)
    offset, notes = _place_in_record(baseline, old, new) if baseline else (0, [])
    summary = f"{_both(old, new)} differ {where_in_words(step, offset)}."
    report = settle(launcher, duel, summary, request.runs, offset)
    findings = tuple(replace(finding, step=step + offset) for finding in report.findings)
    return replace(report, findings=findings, notes=tuple(notes), drift=None if offset else report.drift)


def _both(old: Arm, new: Arm) -> str:
    return "The two commands" if old.root is None else f"The runs of {old.name} and {new.name}"


def _same(launcher: Launcher, request: Request, old: Arm, new: Arm) -> Report:
    if request.runs > 2 and (rerun := repeat(launcher, new, request.runs)).verdict is not Verdict.SAME:
        return rerun
    notes = notes_on_names(old.run.trainers, new.run.trainers)
    if not (facts := despite(old.run.lead.platform, new.run.lead.platform)):
        notes.append("No difference was seen in the two sides' arguments, or in the files loaded by their first step.")
    report = report_of(Verdict.SAME, f"{_both(old, new)} gave the same bits.", [old.run, *new.runs], notes=notes)
    caveat = "Code that these steps do not reach can still differ. For more, raise --steps."
    return replace(report, facts=facts, caveat=caveat)


def _place_in_record(baseline: Baseline, *arms: Arm) -> tuple[int, list[str]]:
    """How many steps of the record lie before the arms' first, and whether each arm follows it from there."""
    excerpts = [excerpt_for(baseline, arm.run) for arm in arms]
    offset = next((excerpt.offset for excerpt in excerpts if excerpt.offset), 0)
    fits = []
    for arm, excerpt in zip(arms, excerpts, strict=True):
        found = differences(excerpt.trainers, arm.run.trainers, edited=True)
        fits.append(f"{arm.name} {f'differs {where_in_words(found[0].step, excerpt.offset)}' if found else 'agrees'}")
    return offset, [*baseline.notes, *joining_notes(baseline, offset), f"Against {baseline.path}, {listed(fits)}."]
