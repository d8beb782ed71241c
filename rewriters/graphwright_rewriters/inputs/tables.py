"""A tolerant CSV parser: it finds the delimiter, the header and the notation of numbers."""

from __future__ import annotations

import csv
import functools
import io
import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from graphwright_rewriters.support.phrases import counted
from graphwright_rewriters.support.sample_messages import SampleError

# A comma comes late, since tables with the others have it in their numbers.
_DELIMITERS = "\t;|, "
_HEAD_ROWS = 50
_MISSING = frozenset({"", "na", "n/a", "#n/a", "null", "none", "?"})
_FLAGS = {"true": 1, "false": 0}
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
_DECIMAL_COMMA = re.compile(r"[-+]?(\d*|\d{1,3}(\.\d{3})+),\d+([eE][-+]?\d+)?")


def plain_name(name: str) -> str:
    """`Sepal Length` is the column of `sepal_length`, as a signature would spell it."""
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_")


@dataclass(frozen=True)
class Column:
    name: str | None
    """None if the table has no header."""
    position: int
    cells: Sequence[str]
    lines: Sequence[int]

    @property
    def title(self) -> str:
        return self.name or f"column {self.position + 1}"

    @functools.cached_property
    def is_numeric(self) -> bool:
        """A few bad cells make an error later, and do not make another kind of column."""
        given = [cell for cell in self.cells if not is_missing(cell)][:_HEAD_ROWS]
        return 2 * sum(map(_is_number, given)) >= max(len(given), 1)

    @property
    def is_blank(self) -> bool:
        return all(map(is_missing, self.cells))

    def numbers(self, *, are_whole: bool, may_lack: bool = False) -> list[float]:
        """A missing value is NaN. Integers keep all their digits."""
        numbers = []
        for cell, line in zip(self.cells, self.lines, strict=True):
            number = _number(self._with_point(cell, line) if self._comma_styles else cell)
            if number is None and is_missing(cell) and (may_lack or not are_whole):
                number = math.nan
            elif number is None or (are_whole and (number % 1 or abs(number) >= 2**63)):
                kind = "whole number" if are_whole else "number"
                raise SampleError(f"{self._at(cell, line)}, which is no {kind}. Correct it.")
            numbers.append(number)
        return numbers

    @functools.cached_property
    def _comma_styles(self) -> set[tuple[bool, bool]]:
        """For each cell with a comma: whether it can set off decimals, and whether thousands."""
        cells = (cell for cell in self.cells if "," in cell)
        return {(bool(_DECIMAL_COMMA.fullmatch(c)), bool(_GROUPED.fullmatch(c))) for c in cells}

    def _with_point(self, cell: str, line: int) -> str:
        """The column's other cells tell what the separators of `1,234` and `1.234` mean."""
        has_decimal_commas = (True, False) in self._comma_styles
        if has_decimal_commas and _DECIMAL_COMMA.fullmatch(cell if "," in cell else f"{cell},0"):
            return cell.replace(".", "").replace(",", ".")
        if not _GROUPED.fullmatch(cell):
            return cell
        if self._groups_thousands:
            return cell.replace(",", "")
        raise SampleError(
            f"{self._at(cell, line)}, where the comma may set off decimals or thousands. Write "
            "numbers with a decimal point, and with no other separator."
        )

    @functools.cached_property
    def _groups_thousands(self) -> bool:
        return (False, True) in self._comma_styles or any("." in cell for cell in self.cells)

    def _at(self, cell: str, line: int) -> str:
        return f"has {cell[:40]!r} in line {line}, under {self.title!r}"


@dataclass(frozen=True)
class Table:
    rows: Sequence[list[str]]
    """Without titles above them, and without empty ones."""
    lines: Sequence[int]
    delimiter: str

    @property
    def is_even(self) -> bool:
        return len({len(row) for row in self.rows}) == 1

    def names_among(self, names: Collection[str]) -> set[str]:
        """Those of these names that the first row has."""
        cells = {plain_name(cell) for row in self.rows[:1] for cell in row} - {""}
        return {name for name in names if plain_name(name) in cells}

    def columns(self, names: Collection[str] = ()) -> list[Column]:
        """The first row is a header if it has one of the names, or a word above numbers."""
        if not self.rows:
            raise SampleError("has no rows. Give at least one row.")
        width = len(self.rows[0])
        for row, line in zip(self.rows, self.lines, strict=True):
            if len(row) < width or any(row[width:]):
                raise SampleError(
                    f"has {counted(len(row), 'cell')} in line {line}, and {width} in line "
                    f"{self.lines[0]}. Give each row as many, and put quotes around a cell that "
                    f"has {self.delimiter!r}."
                )
        whole = list(zip(*self.rows, strict=False))
        headed = [Column(c[0], n, c[1:], self.lines[1:]) for n, c in enumerate(whole)]
        words = [not (_is_number(cells[0]) or is_missing(cells[0])) for cells in whole]
        above = [word for word, column in zip(words, headed, strict=True) if column.is_numeric]
        # This is how pandas writes a frame whose columns have no names.
        is_numbered = width > 2 and self.rows[0] == ["", *map(str, range(width - 1))]
        if not (self.names_among(names) or 2 * sum(above) >= max(len(above), 1) or is_numbered):
            return [Column(None, n, cells, self.lines) for n, cells in enumerate(whole)]
        if len(self.rows) == 1:
            raise SampleError("has a header and no rows. Give at least one row.")
        return headed


@functools.lru_cache(1)  # Each signature looks at it in turn.
def read_table(text: str) -> Table:
    counts = {delimiter: _even_rows(text, delimiter) for delimiter in _DELIMITERS}
    delimiter = max(counts, key=counts.__getitem__) if any(counts.values()) else ","
    found = _rows(text, delimiter, None)
    widths = Counter(len(row) for row, _ in found[:_HEAD_ROWS])
    width = max(widths, key=lambda width: (widths[width], width), default=0)
    found = list(itertools.dropwhile(lambda item: _is_title(item[0], width), found))
    return Table([row for row, _ in found], [line for _, line in found], delimiter)


def is_missing(cell: str) -> bool:
    return cell.lower() in _MISSING


def _rows(text: str, delimiter: str, most: int | None) -> list[tuple[list[str], int]]:
    """Each row that has anything in it, with the number of its line."""
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    stripped = ([cell.strip() for cell in row] for row in reader)
    rows = ((row, reader.line_num) for row in stripped if any(row))
    if delimiter == " ":  # `numpy.savetxt` writes a header as a comment.
        rows = (([cell for cell in row if cell not in ("", "#")], line) for row, line in rows)
    return list(itertools.islice(rows, most))


def _even_rows(text: str, delimiter: str) -> int:
    """How many of the first rows it splits into as many cells, or 0 if that may be chance."""
    rows = [row for row, _ in _rows(text, delimiter, _HEAD_ROWS)]
    if delimiter == " " and not all(map(_is_number, itertools.chain(*rows[1:] or rows))):
        return 0
    most = max(Counter(len(row) for row in rows if len(row) > 1).values(), default=0)
    return most if most == len(rows) or (most > 1 and 2 * most >= len(rows)) else 0


def _is_title(row: list[str], width: int) -> bool:
    """Such as a caption, a comment, or Excel's `sep=;`. A spreadsheet pads it with empty cells."""
    filled = [cell for cell in row if cell]
    is_short = len(filled) == 1 and row[0] in filled and width > 1
    is_remark = row[0].startswith("#") and len(row) != width
    return (is_short or is_remark) and not _is_number(filled[0])


def _is_number(cell: str) -> bool:
    has_comma = _DECIMAL_COMMA.fullmatch(cell) or _GROUPED.fullmatch(cell)
    return bool(has_comma) or _number(cell) is not None


def _number(cell: str) -> float | None:
    text = cell.replace("\N{MINUS SIGN}", "-")
    try:
        return None if "_" in text else int(text) if text.lstrip("+-").isdigit() else float(text)
    except ValueError:
        return _FLAGS.get(text.lower())
