"""A PACS, through DICOMweb (DICOM PS3.18)."""
