"""A whole batch: which models it takes, and its manifest from start to end."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence

from graphwright._batch import manifest
from graphwright._batch.config import Config, matches
from graphwright._batch.store import Store, StoredModel
from graphwright._batch.task import Earlier, Outcome, Task
from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.batch_pb2 import BatchEntry
from graphwright_protos.v1.rewriter_pb2 import ErrorReason

Runner = Callable[[Iterable[Task]], Iterator[Outcome]]


def choose_models(
    source: Store, target: Store, config: Config, include: Sequence[str], exclude: Sequence[str]
) -> list[StoredModel]:
    if source.holds(target) or target.holds(source):
        raise _invalid("One of the two folders is inside the other. Choose another output folder.")
    found = source.find_models()
    for pattern in config.tables:
        if not any(matches(model.name, pattern) for model in found):
            raise _invalid(f"The config's pattern {pattern!r} matches no model in {source.url}.")
    models = [
        model
        for model in found
        if any(matches(model.name, pattern) for pattern in include or ["*"])
        and not any(matches(model.name, pattern) for pattern in exclude)
    ]
    if not models:
        raise _invalid(
            f"No model was found in {source.url}, among {len(found):,} before the patterns."
        )
    return models


def run_batch(
    source: Store, target: Store, models: list[StoredModel], config: Config, runner: Runner
) -> Generator[Outcome, None, None]:
    manifest.gather_receipts(target)
    target.remove_drafts()
    earlier = {
        entry.model: Earlier(entry.digest, list(entry.outputs))
        for entry in manifest.entries(target)
        if entry.status != BatchEntry.STATUS_FAILED
    }
    tasks = (
        Task(source.url, target.url, model, config.order_for(model.name), earlier.get(model.name))
        for model in models
    )
    try:
        yield from runner(tasks)
    finally:
        manifest.gather_receipts(target)


def _invalid(message: str) -> InvalidInputError:
    return InvalidInputError(ErrorReason.INVALID_OPTION, message)
