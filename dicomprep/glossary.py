"""The words of a cache's tables: the flags of rows and the reasons for skips, with the advice that reports give.

Workers make records of these without loading a table library.
"""

from typing import Any

#: A record of the index or of the file table, by column.
Record = dict[str, Any]

ARCHIVE = "archive"  # the `reason` of an archive whose members all have their own records
ERASED = "erased"  # the flag of an erased row, and the `reason` of a file that would bring one back
DELETED = "deleted"  # the `reason` of a file that its PACS no longer has
LEFT_OUT = "left-out"  # the flag of a row that a copy doesn't have
#: By level, the flag of the rows in a copy whose series or study had a file that failed.
INCOMPLETE = {"series": "incomplete-series", "study": "incomplete-study"}

FLAGS = {
    "blank": "the plane is one flat value; check that the window suits these images",
    "saturated": "nearly all pixels are black or white; try another --window",
    "guessed-window": "no window in the file, so its minimum and maximum were used; "
    "--window percentile resists outliers",
    "voi-missing": "the chosen window or LUT is not in the file, so its first was used",
    "not-ct": "a Hounsfield window was applied to another modality; filter with --modality CT",
    "repaired": "the header broke the standard and was mended; the index column `repairs` says how",
    "suspect": "the compressed pixels may be damaged; look at them, and copy the file again",
    "odd-orientation": "turned or mirrored from the usual display of its plane; --orient puts that right",
    "segmentation": "a DICOM SEG, not an image; dp.join_masks reads it, and --where Modality!=SEG drops it",
    "lossy": "the source was compressed with loss; prefer originals where they exist",
    "burned-in": "text is burned into the pixels; it may identify the patient or leak the label",
    "recognizable": "the header says that the patient can be recognised from the pixels, as by their face",
    "localizer": "a scout image; leave these out with --no-localizers",
    "mosaic": "many slices tiled in one image; convert to NIfTI first to get a volume",
    "gap": "several slices are missing from its stack, which 3D samples leave out; ingest the rest",
    "uid-conflict": "different images share one SOP Instance UID; all were kept",
    "incomplete-series": "a file of its series had failed when this copy was made; models of stacks leave it out",
    "incomplete-study": "a file of its study had failed when this copy was made; models of studies leave it out",
    "stale": "the source changed and no longer gives this frame; the row has no pixels",
}

# Files that should have given planes. They fail a strict run, and the next run tries them again.
FAILURES = {
    "unreadable": "the file could not be opened, read or downloaded",
    "empty": "the file has no bytes",
    "truncated": "the file ends early; copy it again",
    "damaged": "the header or the pixels make no sense",
    "no-pixels": "an image's header without its pixel data",
    "unsupported": "an encoding that dicomprep can't decode",
    "missing-tag": "the recipe needs an attribute that the file lacks",
    "over-limit": "past a safety limit; raise it with --limit if the file is real",
    "crashed": "the decoder crashed on it twice",
    "timed-out": "the decoder hung on it twice; raise --limit seconds=N if it is only slow",
    "internal-error": "a fault in dicomprep, not in the file; `dicomprep info --skipped` has the traceback to report",
}

#: The index columns that the file table keeps of a file that a filter has left out, and of one that has failed.
OF_FILTERED_FILES = ("modality", "body_part", "view_position")
OF_FAILED_FILES = (
    *OF_FILTERED_FILES,
    "laterality",
    "series_description",
    "sop_class",
    "study_uid",
    "series_uid",
    "sop_uid",
)

#: The failures that say nothing of what a file holds.
PASSING = ("unreadable", "over-limit", "crashed", "timed-out", "internal-error")

REASONS = FAILURES | {
    "duplicate": "a copy of an image that was kept",
    "not-an-image": "a DICOM object that holds no image",
    "not-dicom": "neither DICOM nor another known image format",
    "other-format": "PNG, JPEG, TIFF, NIfTI, NRRD or MetaImage; include these with --formats all",
    "erased": "of a patient or an image that was erased from this cache",
    "deleted": "the PACS no longer has it, so its rows are stale",
    "filtered": "left out by a filter",
    "litter": "left behind by macOS or Windows",
    "link": "a link to what is read anyway, or a special file",
}
