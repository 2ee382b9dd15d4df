"""python -m benchmarks.dicomweb_script URL FOLDER: save a PACS's files with dicomweb-client, in two processes."""

import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from dicomweb_client import DICOMwebClient

AS_STORED = (("application/dicom", "*"),)


def save(series: dict) -> None:
    uids = (series[tag]["Value"][0] for tag in ("0020000D", "0020000E"))
    for data in DICOMwebClient(sys.argv[1]).retrieve_series(*uids, media_types=AS_STORED):
        data.save_as(Path(sys.argv[2], data.SOPInstanceUID))


if __name__ == "__main__":
    with ProcessPoolExecutor(2) as pool:
        list(pool.map(save, DICOMwebClient(sys.argv[1]).search_for_series()))
