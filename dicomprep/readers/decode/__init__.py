"""DICOM pixel data: from native or compressed bytes to samples."""
