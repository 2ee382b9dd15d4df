"""Making the file answer for what its parsers and decoders raise."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from dicomprep.errors import Skip, cause


@contextmanager
def blaming_the_file() -> Iterator[None]:
    """Turn whatever a parser or decoder raises into a `Skip`. They raise every kind of exception."""
    try:
        yield
    except Skip:
        raise
    except EOFError as error:
        raise Skip("truncated", f"the file is truncated: {cause(error)}") from error
    except (zipfile.BadZipFile, zlib.error) as error:
        raise Skip("damaged", f"the compressed data is damaged: {cause(error)}") from error
    except MemoryError as error:
        raise Skip("over-limit", "there is not enough memory to decode it") from error
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise Skip("unreadable", cause(error)) from error
        raise Skip("damaged", f"the file can't be read: {cause(error)}") from error
