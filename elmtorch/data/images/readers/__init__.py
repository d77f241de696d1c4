"""Decoders for raster images, DICOM and NIfTI."""

from elmtorch.data.images.readers.base import DecodedImage
from elmtorch.data.images.readers.files import decode_file, format_decoding_error

__all__ = ["DecodedImage", "decode_file", "format_decoding_error"]
