"""The models of a batch, and its manifest from start to end."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path

from graphwright._batch import manifest
from graphwright._batch.config import Config
from graphwright._batch.placing import FROM_KERAS
from graphwright._batch.plan import links_in_the_way
from graphwright._batch.store import Inventory, StoredModel, open_store
from graphwright._batch.task import Earlier, Outcome, Stores, Task, record_failure
from graphwright._files import keras
from graphwright._files.disk import file_errors
from graphwright._files.publishing import DRAFT_PREFIX
from graphwright_protos.errors import InvalidInputError, UnavailableError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason

Runner = Callable[[Iterable[Task]], Iterator[Outcome]]


def run_batch(
    stores: Stores, plan: Inventory, config: Config, runner: Runner, *, copies_failed: bool
) -> Generator[Outcome, None, None]:
    target = open_store(stores.target)
    manifest.gather_receipts(target)
    if isinstance(target, Path):
        _clear_the_way(target, plan)
    earlier = {entry.model: Earlier.of(entry) for entry in manifest.entries(target)}

    def task_for(model: StoredModel) -> Task:
        order = config.order_for(model.name)
        return Task(stores, model, order, earlier.get(model.name), copies_failed)

    names = {model.name for model in plan.models}
    clashing = {
        name
        for name in names
        if name.lower().endswith(keras.SUFFIXES) and name + FROM_KERAS in names
        if not config.settings_for(name)["tflite"]
    }
    is_reachable = True
    try:
        yield from (_clash(task_for(model)) for model in plan.models if model.name in clashing)
        yield from runner(task_for(model) for model in plan.models if model.name not in clashing)
    except UnavailableError as error:
        is_reachable = error.reason != "STORE_UNAVAILABLE"
        raise
    finally:
        if is_reachable:  # Otherwise the next run does it.
            manifest.gather_receipts(target)


def _clash(task: Task) -> Outcome:
    taken = task.model.name + FROM_KERAS
    message = f"Its result would take the place of the model {taken}. Rename or --exclude one."
    return record_failure(task, InvalidInputError(ErrorReason.FILE_ERROR, message))


def _clear_the_way(target: Path, plan: Inventory) -> None:
    with file_errors("write", target):
        for draft in list(target.rglob(f"{DRAFT_PREFIX}*")):  # A killed run was writing these.
            shutil.rmtree(draft, ignore_errors=True)
        for link in links_in_the_way(target, plan):
            link.unlink()
