"""A contract for import-linter that lists what may be imported, since nobody can list all that may not."""

from __future__ import annotations

import sys
from fnmatch import fnmatchcase
from typing import Any

from importlinter import Contract, ContractCheck, fields, output


class OnlyImports(Contract):
    """`source_modules` import nothing but the standard library and `allowed_modules`."""

    source_modules = fields.ListField(subfield=fields.StringField())
    allowed_modules = fields.ListField(subfield=fields.StringField())

    def check(self, graph: Any, verbose: bool) -> ContractCheck:
        sources = [module for module in graph.modules if _among(module, self.source_modules)]
        if not sources:
            raise ValueError(f"No module matches {self.source_modules}.")
        broken = sorted(
            f"{source} imports {imported}"
            for source in sources
            for imported in graph.find_modules_directly_imported_by(source)
            if imported not in sys.stdlib_module_names and not _among(imported, self.allowed_modules)
        )
        return ContractCheck(kept=not broken, metadata={"broken": broken})

    def render_broken_contract(self, check: ContractCheck) -> None:
        for line in check.metadata["broken"]:
            output.print_error(line)


def _among(module: str, patterns: Any) -> bool:
    return any(fnmatchcase(module, pattern) or fnmatchcase(module, f"{pattern}.*") for pattern in patterns)
