"""A text sample as a model's inputs: a table of features, `tf.Example`s, lines, or one value."""

from __future__ import annotations

import csv
import io
import math
from collections.abc import Collection, Iterable, Sequence

import numpy as np
from tensorflow.core.example.example_pb2 import Example
from tensorflow.core.framework.types_pb2 import DT_FLOAT, DT_INT32, DT_INT64, DT_STRING

from graphwright_protos._messages.serving_requests import are_examples
from graphwright_protos.v1.rewriter_pb2 import Strings
from graphwright_rewriters.graph import Node
from graphwright_rewriters.graph.arrays import is_float
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.inputs.strings import feature_values, features_of
from graphwright_rewriters.inputs.tables import Column, is_missing, plain_name, read_table
from graphwright_rewriters.inputs.values import InputSpec
from graphwright_rewriters.support.phrases import counted, did_you_mean, quoted, some
from graphwright_rewriters.support.sample_messages import SampleError

# Headers of columns that are no features: always, and where there are too many without them.
_LABELS = frozenset({"label", "labels", "target", "targets", "", "unnamed_0"})
_LIKELY_LABELS = frozenset({"class", "y", "outcome", "species"})
_INDICES = frozenset({"id", "index"})


def is_text(strings: Strings) -> bool:
    return bool(strings.text.strip()) and not are_examples(strings.values)


def columns_named(strings: Strings, inputs: Collection[InputSpec]) -> int:
    """How many of these inputs, and of the features that they are parsed into, its header has."""
    names = [name for spec in inputs for name in (spec.key, *features_of(spec.usage.parser))]
    table = read_table(strings.text)
    # A line of text may well have an input's name in it.
    has_columns = strings.is_table or (table.is_even and len(table.rows[0]) > 1)
    is_lines = not has_columns and all(map(_takes_any_text, inputs))
    return 0 if is_lines else len(table.names_among(names))


def rows_for(strings: Strings, inputs: Collection[InputSpec]) -> dict[str, Array]:
    """By input, an array with a row for each of the file's, or nothing if the file is one value.

    Only strings are left to be given their input's shape.
    """
    needed = [spec for spec in inputs if not spec.has_default] or list(inputs)
    texts = [spec for spec in needed if spec.is_string]
    is_named = columns_named(strings, inputs) > 0
    if len(texts) == 1 and (len(needed) == 1 or not (is_named or strings.is_table)):
        values = _strings_for(strings, texts[0], is_named=is_named)
        return {} if values is None else {texts[0].name: np.array(values, object)}
    if len(texts) > 1 and not (is_named or strings.is_table):
        return {}
    parsing = [spec for spec in texts if features_of(spec.usage.parser)]
    others = [spec for spec in inputs if spec not in parsing]
    rows = _features(strings.text, others) if len(parsing) < len(needed) else {}
    return rows | {t.name: np.array(_examples(strings.text, t), object) for t in parsing}


def _strings_for(strings: Strings, spec: InputSpec, *, is_named: bool) -> list[bytes] | None:
    parser = spec.usage.parser
    if features_of(spec.usage.parser):
        return _examples(strings.text, spec)
    if parser and parser.op == "DecodeCSV":
        return _csv_lines(strings.text, parser)
    if not _takes_any_text(spec) or (spec.shape == () and not (is_named or parser)):
        return None
    if is_named or (strings.is_table and read_table(strings.text).is_even):
        columns = _text_columns(strings.text, spec)
        return [
            cell.encode() for row in zip(*(c.cells for c in columns), strict=True) for cell in row
        ]
    return [line.encode() for line in strings.text.split("\n") if line.strip()]


def _takes_any_text(spec: InputSpec) -> bool:
    """Whether it takes strings, and the model decodes no format of a whole file from them."""
    parser = spec.usage.parser
    reads_lines = not parser or parser.op == "StringToNumber" or spec.usage.is_base64
    return spec.is_string and reads_lines


def _text_columns(text: str, spec: InputSpec) -> list[Column]:
    key, width = spec.key, _width(spec) or 1
    columns = read_table(text).columns([key, "text", *_LABELS])
    if width == 1 and (column := _column_for(key, columns)):
        return [column]
    found = _without_labels(
        [c for c in columns if not c.is_numeric or len(columns) == width], width
    )
    if len(found) != width:
        advice = "Write that name above its column." if width == 1 else "Give those alone."
        count = counted(len(found), "column")
        raise SampleError(f"has {count} of text, and {key!r} takes {width}. {advice}")
    return found


def _features(text: str, inputs: Collection[InputSpec]) -> dict[str, Array]:
    """Each input gets the column of its name. One that has none may get all the other numbers."""
    columns = read_table(text).columns([spec.key for spec in inputs])
    narrow = (spec for spec in inputs if _width(spec) in (1, None) or len(columns) == 1)
    own = {t.name: [column] for t in narrow if (column := _column_for(t.key, columns))}
    rest = [column for column in columns if [column] not in own.values()]
    left = [t for t in inputs if t.name not in own and not t.has_default and t.shape != ()]
    left = left if own or left else [t for t in inputs if not t.has_default] or list(inputs)
    if len(left) == 1 and not left[0].is_string and not (own and _width(left[0]) == 1):
        own[left[0].name] = _numeric_columns(rest, left[0].key, _width(left[0]))
    elif left or not own:
        keys, titles = [spec.key for spec in left], [column.title for column in rest]
        near = did_you_mean(keys[0], titles) if keys else ""
        raise SampleError(
            f"has no column for {quoted(keys) or 'any input'}.{near} Write each input's name "
            "above its column, or give each a file of its own as NAME=FILE."
        )
    return {t.name: _array(own[t.name], t) for t in inputs if t.name in own}


def _numeric_columns(columns: list[Column], key: str, width: int | None) -> list[Column]:
    numeric = [c for c in columns if c.is_numeric or (c.name and c.is_blank)]
    found = _without_labels(numeric, width)
    if found and width in (None, len(found)):
        return found
    if len(found) > (width or 0):
        titles = [column.title for column in found]
        advice = (
            f"They are {some(titles, len(titles), 12)}. Remove those that are no features, or "
            "write `label` above each in a header."
        )
    elif words := [column for column in columns if not (column.is_numeric or column.is_blank)]:
        advice = f"{words[0].title!r} has such values as {words[0].cells[0][:40]!r}. Give numbers."
    else:
        advice = "Give a column for each."
    count, wanted = counted(len(found), "column"), width or "at least one"
    raise SampleError(f"has {count} of numbers, and {key!r} takes {wanted}. {advice}")


def _without_labels(columns: list[Column], width: int | None) -> list[Column]:
    def without(names: frozenset[str]) -> list[Column]:
        return [c for c in columns if c.name is None or plain_name(c.name) not in names]

    columns = without(_LABELS)
    for names in (_INDICES, _LIKELY_LABELS):
        columns = without(names) if width and len(columns) > width else columns
    return columns


def _array(columns: Sequence[Column], spec: InputSpec) -> Array:
    if spec.is_string:
        return np.array([cell.encode() for cell in columns[0].cells], object)
    are_whole = not is_float(spec.dtype)
    numbers = [column.numbers(are_whole=are_whole) for column in columns]
    array = np.array(numbers, np.int64 if are_whole else np.float64).T
    shape = spec.shape if spec.shape is not None else spec.usage.likely_shape
    if len(columns) == 1 and len(shape or ()) < 2:
        return array[:, 0]
    if shape is None or len(shape) == 1:
        return array
    sizes = [size or 1 for size in shape[1:]]
    if None in shape[1:]:
        sizes[shape[1:].index(None)] = max(len(columns) // math.prod(sizes), 1)
    if math.prod(sizes) != len(columns):
        raise SampleError(f"has {len(columns)} columns, which fill no row of {spec.key!r}.")
    return array.reshape(-1, *sizes)


def _width(spec: InputSpec) -> int | None:
    """How many values a row of the input has, if that is known.

    A vector may be a batch of single values, or one row with no batch.
    """
    shape = spec.shape if spec.shape is not None else spec.usage.likely_shape
    if shape is None or None in shape[1:] or (len(shape) == 1 and (shape[0] or 1) > 1):
        return None
    return math.prod(size or 1 for size in shape[1:])


def _examples(text: str, spec: InputSpec) -> list[bytes]:
    """A `tf.Example` for each row. An empty cell leaves its feature to the parser's default."""
    features = features_of(spec.usage.parser)
    columns = read_table(text).columns(features)
    own = {key: [column] for key in features if (column := _column_for(key, columns))}
    wide = [key for key, (_, size) in features.items() if size > 1 and key not in own]
    if len(wide) == 1 and features[wide[0]][0] != DT_STRING:
        rest = [column for column in columns if [column] not in own.values()]
        own[wide[0]] = _numeric_columns(rest, wide[0], features[wide[0]][1])
    if not own:
        raise SampleError(
            f"has no column for any feature that the model parses: {quoted(list(features))}. "
            "Write their names in a header, or give a TFRecord file of `tf.Example`s."
        )
    examples = [Example() for _ in columns[0].cells]
    for key, found in own.items():
        dtype = features[key][0]
        for column in found:
            _add_feature(examples, key, dtype, column, is_part=len(found) > 1)
    return [example.SerializeToString(deterministic=True) for example in examples]


def _add_feature(
    examples: list[Example], key: str, dtype: int, column: Column, *, is_part: bool
) -> None:
    values: list[object]
    if dtype == DT_STRING:
        values = [cell.encode() or None for cell in column.cells]
    else:
        values = list(_numbers(column, are_whole=dtype != DT_FLOAT, may_lack=not is_part))
    for example, value in zip(examples, values, strict=True):
        if value is not None:
            feature_values(example, key, dtype).append(value)


def _numbers(column: Column, *, are_whole: bool, may_lack: bool) -> list[float | None]:
    """With `may_lack`, None stands for a missing value."""
    pairs = zip(column.cells, column.numbers(are_whole=are_whole, may_lack=may_lack), strict=True)
    return [None if may_lack and is_missing(c) else int(n) if are_whole else n for c, n in pairs]


def _csv_lines(text: str, parser: Node) -> list[bytes]:
    """Each row as the model's own parser reads it, with no header."""
    dtypes, chosen = parser.attr("OUT_TYPE"), parser.attr("select_cols", ())
    columns = read_table(text).columns()
    if not chosen and len(columns) > len(dtypes):
        columns = _without_labels(columns, len(dtypes))
    if len(columns) <= max(chosen, default=0) or (not chosen and len(columns) != len(dtypes)):
        raise SampleError(
            f"has {counted(len(columns), 'column')}, and the model parses lines of "
            f"{max(chosen, default=len(dtypes) - 1) + 1}. Give those, in the model's order."
        )
    types = dict(zip(chosen or range(len(dtypes)), dtypes, strict=True))
    spelled = [_spelled(c, types.get(number, DT_STRING)) for number, c in enumerate(columns)]
    delimiter = bytes(parser.attr("field_delim", b",")).decode("latin-1")
    if not parser.attr("use_quote_delim", True):
        return [delimiter.join(row).encode() for row in zip(*spelled, strict=True)]
    return [_csv_line(row, delimiter) for row in zip(*spelled, strict=True)]


def _spelled(column: Column, dtype: int) -> Sequence[str]:
    if dtype == DT_STRING:
        return column.cells
    numbers = _numbers(column, are_whole=dtype in (DT_INT32, DT_INT64), may_lack=True)
    return ["" if number is None else str(number) for number in numbers]


def _csv_line(cells: Iterable[str], delimiter: str) -> bytes:
    csv.writer(line := io.StringIO(), delimiter=delimiter).writerow(cells)
    return line.getvalue().removesuffix("\r\n").encode()


def _column_for(key: str, columns: Sequence[Column]) -> Column | None:
    alike = [c for c in columns if c.name and plain_name(c.name) == plain_name(key)]
    found = [column for column in alike if column.name == key] or alike
    if len(found) > 1:
        raise SampleError(f"has {len(found)} columns for {key!r}. Keep one of them.")
    return found[0] if found else None
