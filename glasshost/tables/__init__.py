"""Tuning tables: what a row says, which problems it is for, and the files that hold the rows."""

from glasshost.tables.files import Table, TableError, add_row, default_path, read_table
from glasshost.tables.row import Row
from glasshost.tables.subject import Subject, subject_of

__all__ = [
    "Row",
    "Subject",
    "Table",
    "TableError",
    "add_row",
    "default_path",
    "read_table",
    "subject_of",
]
