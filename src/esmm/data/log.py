"""A log: any number of files or frames, read as one table in batches."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa

from esmm.data.parsing.columns import Batch, Column, Names
from esmm.data.readers import paths
from esmm.data.readers.frames import PythonPart, frame_part, is_rows
from esmm.data.readers.jsonlines import JsonLinesPart
from esmm.data.readers.opening import files_read, open_files
from esmm.data.readers.part import MOST_COLUMNS, Part
from esmm.data.records.layout import Layout, Overrides
from esmm.data.records.nested import Nested, first_step, may_be_field
from esmm.data.records.objects import holds_objects, undivided
from esmm.distributed import SINGLE_PROCESS, ProcessGroup, current_process_group
from esmm.errors import DataError, choices
from esmm.runtime import progress
from esmm.settings import Settings

Result = TypeVar("Result")

_UNNAMED = re.compile(r"\s*|Unnamed: \d+|__index_level_\d+__", re.IGNORECASE)


class _LogNames(Names):
    """Also finds the fields and entries of nested columns."""

    def __init__(self, names: Iterable[str], layout: Callable[[str], Layout]) -> None:
        super().__init__(names)
        self._outermost, self._layout = Names(self.exact), layout

    def find(self, name: str) -> str | None:
        if (outermost := self._outermost.find(name)) is not None or not may_be_field(name):
            return outermost
        step = first_step(self._outermost, name)
        return step and self._layout(step[0]).find(step[1])


class Log:
    """Columns are matched between parts by name, in any order and letter case."""

    def __init__(self, parts: Sequence[Part], settings: Settings | None = None) -> None:
        self.parts, self._settings = parts, settings
        self.date_order = settings.date_order if settings else None
        self.name = parts[0].name + (f" and {len(parts) - 1:,} more" if len(parts) > 1 else "")
        outermost: list[str] = []
        self.from_folders: set[str] = set()
        self.has_unnamed = False
        self.optional: set[str] = set()  # columns that a part may lack; its batches then do too
        for part in parts:
            _check_header(part)
            known = Names(outermost)
            folders = [name for name in part.folders if not part.names.find(name)]
            named = [name for name in part.columns if not _UNNAMED.fullmatch(name)]
            outermost += [name for name in named + folders if not known.find(name)]
            self.from_folders.update(folders)
            self.has_unnamed |= len(named) < len(part.columns)
        self.names = _LogNames(outermost, self._layout)
        self._layouts: dict[str, Layout] = {}
        self._expected_lengths: dict[str, int] = {}
        self.part_rows: list[int] = []  # once the log has been read
        sizes = [part.rows for part in parts]
        self.rows = None if None in sizes else sum(size or 0 for size in sizes)

    @classmethod
    def open(cls, data: Any, settings: Settings, frame_name: str = "the table") -> "Log":
        """`data` is a file, folder, glob or frame, or a list of them."""
        sources = _listed(data)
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

    @property
    def columns(self) -> list[str]:
        """With a record's fields and a vector's entries in its place. It reads rows to know."""
        return list(self._vector_lengths)

    def vector_length(self, name: str) -> int | None:
        """Of the vector that this column is an entry of, if it is one."""
        return self._expected_lengths.get(name) or self._vector_lengths.get(name)

    def expect_vectors(self, lengths: Mapping[str, int | None]) -> None:
        """From now on, refuse the vectors of these entries if they have another length."""
        self._expected_lengths |= {name: length for name, length in lengths.items() if length}

    def kept_columns(self, names: Sequence[str]) -> list[str]:
        """What --keep means. A JSON file's record has no type to be written in: its fields do."""
        kept = []
        for name in (self.require(name, "--keep names it. ") for name in names):
            is_json = any(isinstance(part, JsonLinesPart) for part in self.parts)
            inner = [c for c in self.columns if c.startswith(f"{name}.")] if is_json else []
            if inner and name not in self._vector_lengths:
                kept += [c.rpartition("[")[0] if self.vector_length(c) else c for c in inner]
            else:
                kept.append(name)
        return list(dict.fromkeys(kept))

    @cached_property
    def _vector_lengths(self) -> dict[str, int | None]:
        """For every column."""
        nested = Names(
            name
            for index, part in enumerate(self.parts)
            for name in part.nested_columns(in_text=index == 0)
        )
        inner = {n: dict(self._layout(n).columns()) for n in self.names.exact if nested.find(n)}
        fields = Names(name for columns in inner.values() for name in columns)
        lengths: dict[str, int | None] = {}
        for name in self.names.exact:
            if name in inner:
                lengths |= inner[name]
            else:  # another file may hold as a field what this one has as a column
                lengths.setdefault(fields.find(name) or name, None)
        if len(lengths) > max(MOST_COLUMNS, len(self.names.exact)):
            raise DataError(
                f"With the fields of its records and the entries of its vectors, {self.name} has "
                f"{len(lengths):,} columns, and the limit is {MOST_COLUMNS:,}. Leave out a vector "
                "with --ignore."
            )
        return lengths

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
                with suppress(pa.ArrowException):  # that is reported if the column is used
                    layout.add(array)
                if layout.is_settled:
                    break
            self._layouts[name] = layout
        return self._layouts[name]

    def require(self, name: str, remedy: str = "") -> str:
        """The log's own spelling of a column's name."""
        if (found := self.names.find(name)) is None:
            raise DataError(
                f"{self.name} has no column {name!r}. {remedy}{choices(name, self.columns)}"
            )
        return found

    def batches(self, columns: Sequence[str]) -> Iterator[Batch]:
        return (batch for _, batch in self._worked(lambda batch: batch, columns, SINGLE_PROCESS))

    def map(
        self, label: str, work: Callable[[Batch], Result], columns: Sequence[str]
    ) -> Iterator[Result]:
        """Each batch's result, in order. Of a team, each worker reads and works on its share."""
        with progress.bar(label, self.rows) as advance:
            for rows, result in self._worked(work, columns, current_process_group()):
                yield result
                advance(rows)

    def _worked(
        self, work: Callable[[Batch], Result], columns: Sequence[str], process_group: ProcessGroup
    ) -> Iterator[tuple[int, Result]]:
        """The pieces are dealt out in rounds, one to each worker."""
        sources = [self._sources(part, columns) for part in self.parts]
        pieces = (
            (index, piece)
            for index, (part, source) in enumerate(zip(self.parts, sources, strict=True))
            for piece in part.pieces(
                list(dict.fromkeys(n for n, _ in source.values() if n in part.names.exact))
            )
        )
        part_rows, start = [0] * len(self.parts), 0
        records: Any = None

        def read_own() -> tuple[int, int] | None:
            nonlocal records
            own = None
            for rank, (index, piece) in enumerate(islice(pieces, process_group.size)):
                if rank == process_group.rank:
                    own = index, len(records := piece())
            return own

        while (dealt := process_group.results(read_own))[0]:
            job: Callable[[], Any] = type(None)
            for rank, (index, rows) in enumerate(filter(None, dealt)):
                if rank == process_group.rank and rows:
                    found = self._columns(
                        self.parts[index], sources[index], records, part_rows[index]
                    )
                    job = partial(work, Batch(found, start, rows))
                part_rows[index], start = part_rows[index] + rows, start + rows
            results = zip(dealt, process_group.results(job), strict=True)
            yield from ((own[1], result) for own, result in results if own and own[1])
        self.rows, self.part_rows = start, part_rows

    def _columns(
        self, part: Part, sources: dict[str, tuple[str, str]], records: pa.RecordBatch, first: int
    ) -> dict[str, Column]:
        place, spelling = partial(_place, part, first), (part.decimal_comma, self.date_order)
        columns, nested = {}, dict[str, Nested]()
        for name, (source, rest) in sources.items():
            array = _array(part, records, source)
            if rest:
                if source not in nested:
                    nested[source] = Nested(Column(source, array, place, *spelling))
                length = self.vector_length(name) if rest.endswith("]") else None
                columns[name] = nested[source].inner(rest, length)
            else:
                columns[name] = Column(source, undivided(array), place, *spelling)
                if isinstance(part, PythonPart) and holds_objects(array):
                    columns[name].as_json = partial(part.json_cells, source, first, len(records))
        return columns

    def _sources(self, part: Part, columns: Sequence[str]) -> dict[str, tuple[str, str]]:
        """For each of `columns`: the one of `part` that it is or lies in, and the rest."""
        own, folders = part.names, Names(part.folders)
        sources = {}
        for name in columns if part.columns or part.rows else ():  # an empty JSON array has none
            if (source := own.find(name) or folders.find(name)) is not None:
                sources[name] = source, ""
            elif self.names.find(name) and (step := first_step(own, name)):
                sources[name] = step
            elif name not in self.optional:
                self.require(name)
                raise DataError(
                    f"{part.name} has no column {name!r}, which other files of the log have. "
                    "Leave out the file, or train with --ignore for the column."
                )
        return sources


def input_sources(data: Any, settings: Settings) -> list[Any]:
    """Every path and frame that a run reads."""
    tables = [
        keyed.table for keyed in (settings.clicks, settings.conversions, *settings.join) if keyed
    ]
    return [source for group in (data, settings.valid, *tables) for source in _listed(group)]


def input_files(data: Any, settings: Settings) -> list[Path]:
    """Every file that a run reads, and so must not write."""
    return files_read([*input_sources(data, settings), settings.init])


def _listed(data: Any) -> Sequence[Any]:
    return data if isinstance(data, list | tuple) and not is_rows(data) else [data]


def _place(part: Part, first: int, row: int) -> str:
    return part.place(first + row)


def _array(part: Part, records: pa.RecordBatch, name: str) -> pa.Array:
    if name in part.folders and name not in part.columns:
        return pa.repeat(part.folders[name], len(records))
    return records[name]


def _check_header(part: Part) -> None:
    if len(part.columns) > MOST_COLUMNS:
        raise DataError(
            f"{part.name} has {len(part.columns):,} columns, and the limit is {MOST_COLUMNS:,}."
        )
    repeats = len(part.names.exact) < len(part.columns)
    for name, count in Counter(part.columns).items() if repeats else ():
        if count > 1 and not _UNNAMED.fullmatch(name):
            raise DataError(
                f"{part.name} has {count} columns called {name!r}. Rename them, or add a header "
                "if that is a row of data."
            )
