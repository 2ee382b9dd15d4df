"""A record of a cache's tables, for those who make records without loading pyarrow."""

from typing import Any

#: A record of either table, by column.
Record = dict[str, Any]

ARCHIVE = "archive"  # the `reason` of an archive whose members all have their own records
