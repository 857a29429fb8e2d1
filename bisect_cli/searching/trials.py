"""The oracle: runs a case once, says how it compares with the fault that is sought, and keeps the log."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from bisect_cli.case.secrets import redact
from bisect_cli.case.types import Case
from bisect_cli.errors import CaseError, NoVerdict
from bisect_cli.judge.results import Finding
from bisect_cli.report.likeness import Find, found_again, same_fault
from bisect_cli.report.model import Report, SearchTrial
from bisect_cli.report.text import clip
from bisect_cli.report.views.findings import where
from bisect_cli.searching.results import AGREE, OTHER, SAME, SKIPPED, Result
from bisect_cli.workers.launch import digest

Compare = Callable[[Case, bool], Report]  # with True, B runs anew and the report is complete
Tell = Callable[[int, SearchTrial], None]  # the trial's number, and the trial

Answer = Report | NoVerdict | CaseError

MESSAGE_CHARACTERS = 200


class Trials:
    def __init__(self, compare: Compare, tell: Tell, find: Find = found_again) -> None:
        self._compare, self._tell, self._find = compare, tell, find
        self._known: dict[str, Answer] = {}
        self._changed: dict[str, Mapping[str, Any]] = {}
        self.sought: Report | None = None  # the first that diverged
        self.log: list[SearchTrial] = []
        self.unsteady = False  # some case gave two results

    def ask(self, case: Case, changed: Mapping[str, Any]) -> Result:
        """`changed` is how the log describes the case."""
        if (key := _key(case)) not in self._known:
            self._known[key], self._changed[key] = self._run(case, changed, False), changed
        return self._result(self._known[key])

    def knows(self, case: Case) -> bool:
        return _key(case) in self._known

    def again(self, case: Case) -> Report | None:
        """Runs a known case anew. None if that gives another result."""
        answer = self._run(case, self._changed[_key(case)], True)
        if isinstance(answer, Report) and self._result(answer) == self._result(self._known[_key(case)]):
            return answer
        self.unsteady = True
        return None

    def report(self, case: Case) -> Report:
        """Of a case that was asked about. Raises what stopped it, if anything did."""
        if not isinstance(answer := self._known[_key(case)], Report):
            raise answer
        return answer

    def fault_in(self, report: Report) -> Finding | None:
        """The fault that is sought, as this report has it."""
        return self._find(self.sought.first, report) if self.sought and self.sought.first else None

    def _run(self, case: Case, changed: Mapping[str, Any], anew: bool) -> Answer:
        answer: Answer
        try:
            answer = self._compare(case, anew)
        except (NoVerdict, CaseError) as error:
            answer, message = error.with_traceback(None), str(error)
        else:
            if self.sought is None and answer.verdict == "diverge":
                self.sought = answer
            self.unsteady |= any(cause.kind == "flaky" for found in answer.findings for cause in found.causes)
            message = self._in_words(answer)
        message = clip(f"repeated; {message}".rstrip("; ") if anew else message, MESSAGE_CHARACTERS)
        self.log.append(SearchTrial(changed=redact(changed), result=self._result(answer), message=message))
        self._tell(len(self.log), self.log[-1])
        return answer

    def _in_words(self, report: Report) -> str:
        if found := self.fault_in(report) or report.first:
            return where(found)
        return "" if report.verdict == "agree" else report.summary

    def _result(self, answer: Answer) -> Result:
        if not isinstance(answer, Report) or answer.verdict == "inconclusive":
            return SKIPPED
        if answer.verdict == "agree":
            return AGREE
        return SAME if self.sought and same_fault(self.sought, answer, self._find) else OTHER


def _key(case: Case) -> str:
    return digest(dict(case.a.settings), dict(case.b.settings), case.prompts, case.options)
