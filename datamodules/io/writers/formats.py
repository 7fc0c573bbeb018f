"""Writing one part with the writer of its format, and reading it back."""

import gzip
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import compress, zip_longest
from pathlib import Path
from typing import BinaryIO, cast

from lightning_lora.datamodules.io.arrow import read_arrow, read_parquet
from lightning_lora.datamodules.io.delimited import read_csv, read_tsv
from lightning_lora.datamodules.io.folders import folder_parts
from lightning_lora.datamodules.io.formats import Reader, file_part, reader_of
from lightning_lora.datamodules.io.json_files import read_json
from lightning_lora.datamodules.io.parts import ContentError, Part, Reading, TextUnit
from lightning_lora.datamodules.io.sheets import read_workbook
from lightning_lora.datamodules.io.streams import is_gzip, open_bytes
from lightning_lora.datamodules.io.text import read_text
from lightning_lora.datamodules.io.writers.arrow import cut_arrow, cut_parquet, cut_saved, write_dataset
from lightning_lora.datamodules.io.writers.cuts import Cut
from lightning_lora.datamodules.io.writers.json_files import bracket_json, cut_json
from lightning_lora.datamodules.io.writers.lines import cut_delimited, cut_text, quote_delimited
from lightning_lora.datamodules.io.writers.sheets import cut_workbook

Writer = Callable[[Cut], None]

_WRITERS: dict[Reader, tuple[Writer, ...]] = {
    read_json: (cut_json, bracket_json),
    read_csv: (partial(cut_delimited, usual=","), partial(quote_delimited, usual=",")),
    read_tsv: (partial(cut_delimited, usual="\t"), partial(quote_delimited, usual="\t")),
    read_workbook: (cut_workbook, partial(cut_workbook, titles=False)),
    read_parquet: (cut_parquet,),
    read_arrow: (cut_arrow,),
    read_text: (cut_text,),
}
"""A reader guesses from the rows, and may guess otherwise from fewer. A second writer is for that case."""

_GZIP_SUFFIXES = (".gz", ".gzip")


def write_part(part: Part, wanted: bytes, path: Path, text_unit: TextUnit) -> list[str]:
    """Write the ``wanted`` rows of ``part``, and tell what else differs. ``ContentError`` if they do not read back."""
    problems = []
    for notes in _attempts(part, wanted, path, text_unit):
        if not (problem := _difference(part, wanted, path, text_unit)):
            return notes
        problems.append(problem)
    raise ContentError(
        f"cannot be written with only these rows: {problems[0]} Nothing was written. Keep or drop one more row, "
        "or save the data as JSONL and score that."
    )


def _attempts(part: Part, wanted: bytes, path: Path, text_unit: TextUnit) -> Iterator[list[str]]:
    source = part.holder
    if not isinstance(source, Path):
        with _created(path, _is_named_gzip(path)) as output:
            write_dataset(source, wanted, output)
        yield ["it is a data set of the hub, so these rows of its training split were written as Parquet"]
    elif source.is_dir():
        cut_saved(source, wanted, path)
        yield []
    else:
        compressed = _is_named_gzip(path) if _is_named_gzip(path) != _is_named_gzip(source) else is_gzip(source)
        for writer in (_copy,) if all(wanted) else _WRITERS[reader_of(source, Reading("train", text_unit))]:
            with _created(path, compressed) as output:
                writer(cut := Cut(source, output, wanted, Reading("train", text_unit)))
            yield cut.notes


def _copy(cut: Cut) -> None:
    with open_bytes(cut.source) as file:
        shutil.copyfileobj(file, cut.output)


def _difference(part: Part, wanted: bytes, path: Path, text_unit: TextUnit) -> str | None:
    # Reading the part again also shows whether its file has changed since its rows were counted.
    expected = compress(part.records(Reading("train", text_unit)), wanted)
    try:
        written = folder_parts(path, "train", [])[0] if path.is_dir() else file_part(path)
        for row, (old, new) in enumerate(zip_longest(expected, written.records(Reading("train", text_unit)))):
            if old is None or new is None or old[1] != new[1]:
                return f"read back, the new file would differ from them at its row {row}."
    except ContentError as error:
        return f"read back, {error.message('it')}"
    return None


def _is_named_gzip(path: Path) -> bool:
    return path.suffix.lower() in _GZIP_SUFFIXES


@contextmanager
def _created(path: Path, compressed: bool) -> Iterator[BinaryIO]:
    with gzip.GzipFile(path, "wb", compresslevel=6, mtime=0) if compressed else path.open("wb") as file:
        yield cast(BinaryIO, file)
