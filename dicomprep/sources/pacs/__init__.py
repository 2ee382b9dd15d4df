"""A PACS as a source and as a target, through DICOMweb (DICOM PS3.18) or DIMSE (PS3.7)."""
