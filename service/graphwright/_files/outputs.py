"""What one command or call writes. Every interface goes through these guards."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from graphwright._files import ownership
from graphwright._files.atomic import (
    publish_files,
    publish_folder,
    refuse_unsafe_upload,
    staged,
    write_all,
)
from graphwright._files.checkpoints import STATE_FILE, checkpoint_of, checkpoint_paths
from graphwright._files.disk import display_name, file_errors, open_files_under
from graphwright._files.drafts import remove_abandoned
from graphwright._files.forms import form_for, holds_saved_model, names_beside, refuse_keras_name
from graphwright._files.model_files import is_saved_model, model_paths
from graphwright._files.ownership import RECORD, Change, as_record, plan_change
from graphwright._files.permissions import Access
from graphwright._files.urls import Place, Url, is_within, name_in, real_place
from graphwright._files.vocabularies import vocabularies_beside
from graphwright._transport.wire import Files
from graphwright_protos.errors import InvalidInputError, file_error
from graphwright_rewriters.support.buffers import Content
from graphwright_rewriters.support.saved_files import LOADED_FOLDERS, belongs_to_graph, is_loaded

_AWAITS_MODEL = (*LOADED_FOLDERS, "assets.extra")


class Outputs:
    """Making one refuses, before any work, places that cannot be written or hold an input."""

    def __init__(
        self,
        places: Iterable[Place | None],
        models: Sequence[Place] = (),
        checkpoint: Place | None = None,
        others: Sequence[Place] = (),
        *,
        result: Place | None = None,
    ) -> None:
        """`others` are the further files that are read, such as samples and plug-ins.

        `result` is the place of the model. If that is a folder, the other places may be inside it.
        """
        self._places = list(filter(None, [result, *places]))
        self._inside = {p: name for p in self._places if (name := _name_inside(p, result))}
        self._inputs: list[Place] = []
        self._own_names: dict[str, str] = {}
        self._model_access = self._access = Access()
        if not self._places:
            return
        weights = checkpoint_paths(checkpoint)
        self._inputs += [*others, *weights, *(file.parent / STATE_FILE for file in weights[:1])]
        self._model_access = Access().within(weights)
        for model in models:
            self._add_model(model, has_checkpoint=bool(weights))
        self._access = Access().within(self._inputs)
        for number, place in enumerate(self._places):
            earlier = self._places[:number]
            self._refuse_overlap([place], earlier[1:] if place in self._inside else earlier)
            with file_errors("write", place):
                if isinstance(place, Path):
                    for folder in {place.parent, Path(os.path.realpath(place)).parent}:
                        remove_abandoned(folder)
                _refuse_unfit(place, self._inside.values())

    def write(self, contents: Mapping[Place, Content]) -> None:
        """Write single files that the user has named."""
        write_all(contents, self._access)

    def foresee(self, output: Place, model: Files) -> None:
        """Refuse now what a long search would only find at its end."""
        refuse_keras_name(model, output)
        if holds_saved_model(model) and not form_for(output):
            self._change_of_folder(output, model)

    def write_model(self, output: Place, files: Files, extras: Mapping[Place, Content]) -> None:
        """Write a result, and with it files such as a report."""
        for name in files:
            if not ownership.is_plain(name):
                raise file_error(f"The result's file {name!r} is outside its folder.")
        refuse_keras_name(files, output)
        # A draft cannot wait in a folder that is about to be replaced.
        late = {place: content for place, content in extras.items() if place in self._inside}
        with staged({p: extras[p] for p in extras if p not in late}, self._access):
            if holds_saved_model(files) and not form_for(output):
                self._write_folder(output, files)
                self.write(late)
            elif late:
                raise _refusal(next(iter(late)), f"the result {output} is a file, and no folder")
            else:
                with file_errors("write", output):
                    weights = checkpoint_of(output) if output.parent.is_dir() else []
                misfits = [file.name for file in weights]
                self.write_beside(output, names_beside(files, output), misfits, self._model_access)

    def write_beside(
        self, output: Place, files: Files, misfits: Sequence[str], access: Access | None = None
    ) -> None:
        """Write the file that the user has named, which is the first, and some beside it.

        No earlier file with a name among `misfits` may stay there.
        """
        access = access or self._access
        root, record = output.parent, output.with_name(f".{output.name}{RECORD}")
        if output.is_dir():
            raise _refusal(output, "it is a folder, and the result is a file")
        ours = ownership.read_record(record)
        if len(files) == 1 and not ours and not misfits:
            write_all({output: files[output.name]}, access)
            return
        change = plan_change(root, files, ours, misfits, named=output.name)
        others = [
            place for place in self._places if place.parent != root or place.name not in files
        ]
        self._refuse_overlap([root / name for name in (*files, *change.removed)], others)
        refuse_unsafe_upload(change)
        write_all({record: as_record(change.before | change.after)}, access)
        publish_files(change, access)
        if len(files) > 1:
            write_all({record: as_record(change.after)}, access)
        else:
            with file_errors("remove", record):
                record.unlink()

    def _write_folder(self, output: Place, files: Files) -> None:
        change = self._change_of_folder(output, files)
        refuse_unsafe_upload(change)
        if isinstance(output, Url):  # An upload that is cut short leaves some of each.
            write_all({output / RECORD: as_record(change.before | change.after)})
        publish_folder(change, self._model_access, {RECORD: as_record(change.after)})

    def _change_of_folder(self, output: Place, files: Files) -> Change:
        with file_errors("write", output):
            if output.is_file():
                raise _refusal(output, "it is a file, and the result is a folder")
            ours, misfits = ownership.written_in(output), ownership.graph_files_in(output)
        named = {self._own_names.get(name, name): content for name, content in files.items()}
        # The model may be an earlier result, with its record and its report.
        for name in (RECORD, *self._inside.values()):
            named.pop(name, None)
        return plan_change(output, named, ours, misfits)

    def _add_model(self, model: Place, *, has_checkpoint: bool) -> None:
        root, files = model_paths(model)
        names = [name_in(file, root) for file in files]
        if len(files) > 1 and is_saved_model(root):
            # A name that is not UTF-8 crosses the wire in another form.
            self._own_names |= {display_name(name): name for name in names}
            self._inputs += [root, *files]
            self._model_access = access_of_folder(root, names)
            return
        if (files[0].suffix == ".meta" or has_checkpoint) and files[0].is_file():
            [graph] = open_files_under(root, files[:1]).values()
            files += (root / Path(name).name for name in vocabularies_beside(files[0], graph))
        self._inputs += files
        self._model_access = self._model_access.within([model, *files])

    def _refuse_overlap(self, places: Iterable[Place], other_outputs: Iterable[Place]) -> None:
        taken = {real_place(place) for place in (*self._inputs, *other_outputs)}
        for place in places:
            with file_errors("write", place):
                if any(_overlap(real_place(place), other) for other in taken):
                    raise _refusal(place, "the same command reads or writes there")


def access_of_folder(root: Place, names: Iterable[str]) -> Access:
    """One private file beside a model does not make the model private."""
    parts = [name for name in names if belongs_to_graph(name) or is_loaded(name)]
    folders = {root / name.rpartition("/")[0] for name in parts}
    return Access(folder=root).within([*folders, *(root / name for name in parts)])


def _overlap(first: Place, second: Place) -> bool:
    if is_within(first, second) or is_within(second, first):
        return True
    # A second mount, or a disk that ignores case, gives a file another name.
    return (
        isinstance(first, Path)
        and isinstance(second, Path)
        and first.exists()
        and second.exists()
        and first.samefile(second)
    )


def _name_inside(place: Place, folder: Place | None) -> str | None:
    """Its name in the folder of a SavedModel, if it is there and no loader would read it."""
    if folder is None or form_for(folder):
        return None
    place, folder = real_place(place), real_place(folder)
    if place == folder or not is_within(place, folder):
        return None
    name = name_in(place, folder)
    is_taken = name == RECORD or belongs_to_graph(name) or name.partition("/")[0] in _AWAITS_MODEL
    return None if is_taken else name


def _refuse_unfit(place: Place, inside: Iterable[str]) -> None:
    if isinstance(place, Path):
        nearest = next(filter(os.path.lexists, place.parents), place)
        if not nearest.is_dir():
            raise _refusal(place, f"{nearest} is not a folder")
    if place.exists() and not place.is_file() and not _is_for_a_model(place, inside):
        raise _refusal(place, "it is neither a file, an empty folder nor a SavedModel to replace")


def _is_for_a_model(folder: Place, inside: Iterable[str]) -> bool:
    """A run that had no result may have left those of its outputs that are `inside`."""
    if not folder.is_dir():
        return False
    if is_saved_model(folder) or (folder / RECORD).is_file():
        return True
    expected = {*_AWAITS_MODEL, *(name.partition("/")[0] for name in inside)}
    return all(entry.name in expected or entry.name[0] == "." for entry in folder.iterdir())


def _refusal(place: Place, problem: str) -> InvalidInputError:
    return file_error(f"Cannot write {place}: {problem}. Choose another name.")
