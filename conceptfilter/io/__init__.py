"""The files that users bring and keep: dictionaries, matrices, selections, tables and JSON documents."""

__lazy_modules__ = ["conceptfilter.io.dictionaries", "conceptfilter.io.selections", "conceptfilter.io.stored_matrices"]

from conceptfilter.io.dictionaries import Dictionary, is_dictionary, load_dictionary
from conceptfilter.io.documents import encode_document, encode_json, read_document
from conceptfilter.io.model_names import get_local_directory
from conceptfilter.io.outputs import (
    check_outputs,
    encode_figure,
    find_unused_path,
    lock_output,
    open_atomic,
    require_suffix,
    write_atomic,
)
from conceptfilter.io.selections import encode_selection, load_selection, save_selection
from conceptfilter.io.sidecars import ImageRows, Origin, Sidecar, encode_sidecar, read_sidecar
from conceptfilter.io.stored_matrices import encode_matrix, encode_matrix_sidecar
from conceptfilter.io.tables import encode_table, find_table, format_table, pick_cells, read_text, write_table
from conceptfilter.names import casefold_name, deduplicate_names

__all__ = [
    "Dictionary",
    "ImageRows",
    "Origin",
    "Sidecar",
    "casefold_name",
    "check_outputs",
    "deduplicate_names",
    "encode_document",
    "encode_figure",
    "encode_json",
    "encode_matrix",
    "encode_matrix_sidecar",
    "encode_selection",
    "encode_sidecar",
    "encode_table",
    "find_table",
    "find_unused_path",
    "format_table",
    "get_local_directory",
    "is_dictionary",
    "load_dictionary",
    "load_selection",
    "lock_output",
    "open_atomic",
    "pick_cells",
    "read_document",
    "read_sidecar",
    "read_text",
    "require_suffix",
    "save_selection",
    "write_atomic",
    "write_table",
]
