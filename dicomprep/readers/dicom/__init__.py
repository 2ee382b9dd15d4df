"""DICOM files: parsing their headers, and what those say about each frame."""
