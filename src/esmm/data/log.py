"""A log, which is any number of files or frames that are read in batches as one table."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import chain, islice
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from esmm.data.parsing.columns import Batch, Column, Names, normalize_name
from esmm.data.parsing.ids import ids
from esmm.data.readers import paths
from esmm.data.readers.frames import PythonPart, frame_part, is_rows
from esmm.data.readers.jsonlines import JsonLinesPart
from esmm.data.readers.opening import files_read, open_files
from esmm.data.readers.part import MAX_COLUMNS, Part
from esmm.data.records.layout import Layout, Overrides
from esmm.data.records.nested import Nested, first_step, may_be_field
from esmm.data.records.objects import holds_objects, undivided
from esmm.distributed import SINGLE_PROCESS, ProcessGroup, current_process_group
from esmm.errors import DataError, suggest_names
from esmm.runtime import progress
from esmm.runtime.object_storage import Location
from esmm.settings import Settings

Result = TypeVar("Result")
_Sources = dict[str, tuple[str, str]]

_UNNAMED = re.compile(r"\s*|Unnamed: \d+|__index_level_\d+__", re.IGNORECASE)


class _LogNames(Names):
    """Column names that also find the fields of nested columns, such as `user.age`."""

    def __init__(self, names: Iterable[str], layout: Callable[[str], Layout]) -> None:
        super().__init__(names)
        self._top_level, self._layout = Names(self.exact), layout

    def find(self, name: str) -> str | None:
        if (top_level := self._top_level.find(name)) is not None or not may_be_field(name):
            return top_level
        step = first_step(self._top_level, name)
        return step and self._layout(step[0]).find(step[1])


class Selection(NamedTuple):
    """The rows that have one of some values in a column, in any letter case."""

    column: str
    values: Sequence[str]

    def rows(self, column: Column) -> NDArray[np.int64]:
        distinct, of_row = ids(column)
        return np.flatnonzero(np.array(list(map(self.holds, distinct.to_pylist())), bool)[of_row])

    def holds(self, value: str) -> bool:
        return normalize_name(value) in map(normalize_name, self.values)


class Log:
    """The parts of a log. Their columns are matched by name, in any order and letter case."""

    def __init__(self, parts: Sequence[Part], settings: Settings | None = None) -> None:
        self.parts, self._settings = parts, settings
        self.selection: Selection | None = None
        self.whole = self  # the log that the selection is made from
        self.date_order = settings.date_order if settings else None
        self.name = parts[0].name + (f" and {len(parts) - 1:,} more" if len(parts) > 1 else "")
        top_level: list[str] = []
        self.from_folders: set[str] = set()
        self.has_unnamed = False
        # A part may lack these columns, and then its batches lack them too.
        self.optional: set[str] = set()
        for part in parts:
            _check_header(part)
            seen = Names(top_level)
            folders = [name for name in part.folders if not part.names.find(name)]
            named_columns = [name for name in part.columns if not _UNNAMED.fullmatch(name)]
            top_level += [name for name in named_columns + folders if not seen.find(name)]
            self.from_folders.update(folders)
            self.has_unnamed |= len(named_columns) < len(part.columns)
        self.names = _LogNames(top_level, self._layout)
        self._layouts: dict[str, Layout] = {}
        self.part_rows: list[int] = []  # This is filled in once the log has been read.
        row_counts = [part.rows for part in parts]
        self.rows = None if None in row_counts else sum(count or 0 for count in row_counts)

    @classmethod
    def open(cls, data: Any, settings: Settings, frame_name: str = "the table") -> "Log":
        """Open `data`, which is a file, folder, glob or frame, or a list of them."""
        sources = _as_list(data)
        parts = open_files([source for source in sources if paths.is_path(source)], settings)
        if frames := [
            frame_part(source, frame_name) for source in sources if not paths.is_path(source)
        ]:
            if len(frames) < len(sources):
                raise DataError("Give either paths or tables as one log, not both.")
            return cls(frames, settings)
        if not parts:
            raise DataError("There are no rows to read: name a file that is not empty.")
        return cls(parts, settings)

    def where(self, selection: Selection) -> "Log":
        """The same files as a log of the selected rows. Errors still name the files' own lines."""
        column = self.require(selection.column)
        parts = [
            p for p in self.parts if column not in p.folders or selection.holds(p.folders[column])
        ]
        selected = Log(parts or self.parts, self._settings)
        selected.selection, selected.whole = selection, self
        return selected

    def kept_columns(self, names: Sequence[str]) -> list[str]:
        """Resolve --keep. A record in a JSON file has no Arrow type, so its fields are kept."""
        kept = []
        for name in (self.require(name, "--keep names it. ") for name in names):
            is_json = any(isinstance(part, JsonLinesPart) for part in self.parts)
            fields = (
                [column for column in self.columns if column.startswith(f"{name}.")]
                if is_json
                else []
            )
            kept += fields if fields and name not in self.columns else [name]
        return list(dict.fromkeys(kept))

    @cached_property
    def columns(self) -> list[str]:
        """The column names, with each record replaced by its fields. Finding them reads rows."""
        nested = Names(name for part in self.parts for name in part.nested_columns())
        fields_by_record = {
            name: list(self._layout(name).columns())
            for name in self.names.exact
            if nested.find(name)
        }
        fields = Names(name for columns in fields_by_record.values() for name in columns)
        # Another file may hold as a field what this one has as a column.
        expanded = (
            fields_by_record.get(name, [fields.find(name) or name]) for name in self.names.exact
        )
        columns = list(dict.fromkeys(chain.from_iterable(expanded)))
        if len(columns) > max(MAX_COLUMNS, len(self.names.exact)):
            raise DataError(
                f"With the fields of its records, {self.name} has {len(columns):,} columns, and "
                f"the limit is {MAX_COLUMNS:,}. Read a record as one column with --list."
            )
        return columns

    def _layout(self, name: str) -> Layout:
        if name not in self._layouts:
            layout = Layout(name, Overrides(self._settings))
            arrays = (
                batch[source]
                for part in self.parts
                if (source := part.names.find(name))
                for batch in part.read([source])
            )
            for array in arrays:
                # Such an error is reported later, if the column is used.
                with suppress(pa.ArrowException):
                    layout.add(array)
                if layout.is_settled:
                    break
            self._layouts[name] = layout
        return self._layouts[name]

    def require(self, name: str, remedy: str = "") -> str:
        """Return the log's spelling of a column's name, or raise an error that suggests others."""
        if (actual_name := self.names.find(name)) is None:
            raise DataError(
                f"{self.name} has no column {name!r}. {remedy}{suggest_names(name, self.columns)}"
            )
        return actual_name

    def batches(self, columns: Sequence[str]) -> Iterator[Batch]:
        """Yield every batch in this process, whether or not it is part of a process group."""
        results = self._map_batches(lambda batch: batch, columns, SINGLE_PROCESS)
        return (batch for _, batch in results)

    def map(
        self, label: str, work: Callable[[Batch], Result], columns: Sequence[str]
    ) -> Iterator[Result]:
        """Apply `work` to each batch, and yield the results in order, with a progress bar.

        In a process group, each worker reads and processes its share, and all get every result.
        """
        with progress.bar(label, self.rows) as advance:
            for rows, result in self._map_batches(work, columns, current_process_group()):
                yield result
                advance(rows)

    def _map_batches(
        self, work: Callable[[Batch], Result], columns: Sequence[str], process_group: ProcessGroup
    ) -> Iterator[tuple[int, Result]]:
        """Yield each batch's row count and result. In each round, every worker takes one piece."""
        selected_by = [self.selection.column] if self.selection else []
        sources = [self._sources(part, [*columns, *selected_by]) for part in self.parts]
        pieces = (
            (index, piece)
            for index, (part, source) in enumerate(zip(self.parts, sources, strict=True))
            for piece in part.pieces(
                list(dict.fromkeys(name for name, _ in source.values() if name in part.names.exact))
            )
        )
        part_rows, rows_read, start = [0] * len(self.parts), [0] * len(self.parts), 0
        records: Any = None
        kept: Sequence[int] | NDArray[np.int64] = ()  # the places of `records` in their piece

        def read_local_piece() -> tuple[int, int, int] | None:
            """Read this worker's piece of the round. Returns its part, its rows and those kept."""
            nonlocal records, kept
            counts = None
            for rank, (index, piece) in enumerate(islice(pieces, process_group.size)):
                if rank == process_group.rank:
                    kept = range(rows := len(records := piece()))
                    if self.selection and rows:
                        kept = self._selected(self.parts[index], sources[index], records)
                        records = records.take(kept)
                    counts = index, rows, len(kept)
            return counts

        while (round_pieces := process_group.results(read_local_piece))[0]:
            job: Callable[[], Any] = type(None)  # A worker without rows returns None.
            for rank, (index, read, rows) in enumerate(filter(None, round_pieces)):
                if rank == process_group.rank and rows:
                    part, first = self.parts[index], rows_read[index]
                    place = partial(_place, part, first, kept)
                    batch_columns = self._columns(part, sources[index], records, first, place)
                    job = partial(work, Batch(batch_columns, start, rows))
                part_rows[index], start = part_rows[index] + rows, start + rows
                rows_read[index] += read
            results = zip(round_pieces, process_group.results(job), strict=True)
            yield from ((piece[2], result) for piece, result in results if piece and piece[2])
        self.rows, self.part_rows = start, part_rows

    def _selected(
        self, part: Part, sources: _Sources, records: pa.RecordBatch
    ) -> NDArray[np.int64]:
        assert self.selection is not None
        source = {self.selection.column: sources[self.selection.column]}
        [column] = self._columns(part, source, records, 0, lambda _: part.name).values()
        return self.selection.rows(column)

    def _columns(
        self,
        part: Part,
        sources: _Sources,
        records: pa.RecordBatch,
        first_row: int,
        place: Callable[[int], str],
    ) -> dict[str, Column]:
        notation = part.decimal_comma, self.date_order
        columns, nested = {}, dict[str, Nested]()
        for name, (source, rest) in sources.items():
            array = _array(part, records, source)
            if rest:
                if source not in nested:
                    nested[source] = Nested(Column(source, array, place, *notation))
                columns[name] = nested[source].inner(rest)
            else:
                columns[name] = Column(source, undivided(array), place, *notation)
                if isinstance(part, PythonPart) and holds_objects(array):
                    columns[name].as_json = partial(
                        part.json_cells, source, first_row, len(records)
                    )
        return columns

    def _sources(self, part: Part, columns: Sequence[str]) -> _Sources:
        """Map each of `columns` to the column of `part` that holds it, and the path within."""
        part_names, folders = part.names, Names(part.folders)
        sources = {}
        # An empty JSON array has no columns, and lacks none.
        for name in columns if part.columns or part.rows else ():
            if (source := part_names.find(name) or folders.find(name)) is not None:
                sources[name] = source, ""
            elif self.names.find(name) and (step := first_step(part_names, name)):
                sources[name] = step
            elif name not in self.optional:
                self.require(name)
                raise DataError(
                    f"{part.name} has no column {name!r}, which other files of the log have. "
                    "Leave out the file, or train with --ignore for the column."
                )
        return sources


def input_sources(data: Any, settings: Settings) -> list[Any]:
    """List every path and frame that a run reads."""
    tables = [
        keyed.table for keyed in (settings.clicks, settings.conversions, *settings.join) if keyed
    ]
    return [
        source
        for group in (data, settings.valid, settings.history, *tables)
        for source in _as_list(group)
    ]


def input_files(data: Any, settings: Settings) -> list[Location]:
    """List every file that a run reads, and therefore must not overwrite."""
    return files_read([*input_sources(data, settings), settings.init])


def _as_list(data: Any) -> Sequence[Any]:
    return data if isinstance(data, list | tuple) and not is_rows(data) else [data]


def _place(part: Part, first_row: int, kept: Sequence[int] | NDArray[np.int64], row: int) -> str:
    return part.place(first_row + int(kept[row]))


def _array(part: Part, records: pa.RecordBatch, name: str) -> pa.Array:
    if name in part.folders and name not in part.columns:
        return pa.repeat(part.folders[name], len(records))
    return records[name]


def _check_header(part: Part) -> None:
    if len(part.columns) > MAX_COLUMNS:
        raise DataError(
            f"{part.name} has {len(part.columns):,} columns, and the limit is {MAX_COLUMNS:,}."
        )
    has_repeats = len(part.names.exact) < len(part.columns)
    for name, count in Counter(part.columns).items() if has_repeats else ():
        if count > 1 and not _UNNAMED.fullmatch(name):
            raise DataError(
                f"{part.name} has {count} columns called {name!r}. Rename them, or add a header "
                "if that is a row of data."
            )
