"""Conformance cases, self-tests, synthetic inputs and samples."""
