"""The models of a batch, and its manifest from start to end."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path

from graphwright._batch import manifest, migrations
from graphwright._batch.config import Config
from graphwright._batch.placement import FROM_KERAS
from graphwright._batch.plan import links_in_the_way
from graphwright._batch.store import Inventory, StoredModel, open_store
from graphwright._batch.task import Earlier, ModelTask, Outcome, Stores, record_failure
from graphwright._files import keras
from graphwright._files.disk import display_name, file_errors
from graphwright._files.drafts import remove_abandoned
from graphwright._files.ownership import COPIES, Written, digest_at, read_record
from graphwright._files.permissions import Access
from graphwright._files.urls import Place, name_in
from graphwright_protos.errors import InvalidInputError, UnavailableError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason

Runner = Callable[[Iterable[ModelTask]], Iterator[Outcome]]


def run_batch(
    stores: Stores, plan: Inventory, config: Config, runner: Runner, *, copies_failed: bool
) -> Generator[Outcome, None, None]:
    source, target = map(open_store, stores)
    carried = read_record(target / COPIES)
    if isinstance(target, Path):
        _clear_the_way(source, target, plan, carried)
    migrations.add_digests(source, target)
    manifest.gather_receipts(target)
    migrations.add_digests(source, target)  # For the receipts of a run that was killed.
    earlier = {entry.model: Earlier.of(entry) for entry in manifest.entries(target)}
    digests = dict(carried)

    def task_for(model: StoredModel) -> ModelTask:
        order, before = config.options_for(model.name), earlier.get(display_name(model.name))
        # Files that came to the input before their graph did were copied then.
        paths = (posixpath.join(model.folder, name) for name in model.files)
        ours = frozenset((display_name(path), digests[path]) for path in paths if path in digests)
        return ModelTask(stores, model, order, before, ours, copies_failed)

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


def _clash(task: ModelTask) -> Outcome:
    taken = task.model.name + FROM_KERAS
    message = f"Its result would take the place of the model {taken}. Rename or --exclude one."
    return record_failure(task, InvalidInputError(ErrorReason.FILE_ERROR, message))


def _clear_the_way(source: Place, target: Path, plan: Inventory, carried: Written) -> None:
    with file_errors("write", target):
        if not target.exists():
            target.mkdir(parents=True)
            Access().within([source]).limit(target)
        for folder, _, _ in os.walk(target):
            remove_abandoned(Path(folder))
        # Writing through the link of an earlier run would hit the model that it leads to.
        for link in links_in_the_way(target, plan):
            name = name_in(link, target)
            if (name, digest_at(target, name)) in carried:
                link.unlink()
