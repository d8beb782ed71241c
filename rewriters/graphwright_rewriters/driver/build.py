"""The stages between a plan and its files."""

from __future__ import annotations

from graphwright_rewriters.driver.edit import run_pipeline
from graphwright_rewriters.driver.emit import Output, emit
from graphwright_rewriters.driver.import_check import check_import
from graphwright_rewriters.driver.plan import Plan
from graphwright_rewriters.pipeline import Progress


def build(plan: Plan, progress: Progress) -> Output:
    """Run the passes and write their result, which is yet to be verified."""
    edited = run_pipeline(plan, progress)
    check_import(edited)
    return emit(edited, progress)
