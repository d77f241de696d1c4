"""Saving, loading and exporting a fitted ``Classifier``."""

from elmtorch.io.model_file import (
    MODEL_FILENAME,
    describe_model,
    extract_packed_model,
    load_model,
    pack_model,
    read_archive,
    resolve_model_path,
    save_model,
    unpack_model,
    write_archive,
)

__all__ = [
    "MODEL_FILENAME",
    "describe_model",
    "extract_packed_model",
    "load_model",
    "pack_model",
    "read_archive",
    "resolve_model_path",
    "save_model",
    "unpack_model",
    "write_archive",
]
