"""Geometry: where a plane lies in its frame, and in the patient."""
