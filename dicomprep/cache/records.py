"""A record of a cache's tables, for those who make records without loading pyarrow."""

from typing import Any

#: A record of either table, by column.
Record = dict[str, Any]

ARCHIVE = "archive"  # the `reason` of an archive whose members all have their own records
ERASED = "erased"  # the flag of an erased row, and the `reason` of a file that would bring one back
LEFT_OUT = "left-out"  # the flag of a row that a copy doesn't have
