"""DICOM headers: finding their elements, and what those say about a frame."""
