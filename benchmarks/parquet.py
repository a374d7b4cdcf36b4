"""A table of random numbers, which the slow store serves under many names."""

from pathlib import Path

import numpy
import pyarrow
import pyarrow.parquet

from benchmarks.generated import Collection

COLUMNS = 16
NARROW = ["c03", "c11"]
_ROW_GROUPS = 8


def parquet_files(scratch: Path, count: int, size: int) -> Collection:
    rows, generator, path = size // 8 // COLUMNS, numpy.random.default_rng(0), scratch / "table.parquet"
    table = pyarrow.table({f"c{number:02}": generator.random(rows) for number in range(COLUMNS)})
    pyarrow.parquet.write_table(table, path, row_group_size=-(-rows // _ROW_GROUPS), use_dictionary=False)
    return Collection("table", count, path.stat().st_size, head=str(path))


def narrow_bytes(data: Collection) -> int:
    """Of one file: the columns `NARROW`, and the footer."""
    found = pyarrow.parquet.read_metadata(data.head)
    chunks = (found.row_group(row).column(column) for row in range(found.num_row_groups) for column in range(COLUMNS))
    return int(
        found.serialized_size + sum(each.total_compressed_size for each in chunks if each.path_in_schema in NARROW)
    )
