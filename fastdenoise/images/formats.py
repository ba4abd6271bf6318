"""Image formats by extension and by signature, with the reason for each that is not supported."""

import re
from pathlib import Path

FORMAT_NAMES = "PNG, JPEG, TIFF, WebP, AVIF, JPEG XL, BMP or EXR"
TIFF_SUFFIXES = frozenset({".tif", ".tiff", ".btf", ".tf2", ".tf8", ".stk", ".lsm"})
SUFFIXES = TIFF_SUFFIXES | {".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".webp", ".avif", ".jxl", ".bmp", ".exr"}

_UNSUPPORTED_SUFFIXES = {
    "HEIC": "heic heif hif",
    "camera raw": "3fr arw cr2 cr3 crw dcr dng erf fff gpr iiq kdc mef mos mrw nef nrw orf pef raf raw rw2 rwl sr2 srf "
    "srw x3f",
    "GIF": "gif",
    "JPEG 2000": "jp2 j2k j2c jpf jpx jph",
    "Photoshop": "psd psb",
    "Netpbm": "pbm pgm ppm pnm pam pfm",
    "DICOM": "dcm dicom",
    "FITS": "fit fits fts",
    "microscope container": "czi nd2 lif oib oir vsi ims mrc dm3 dm4 svs ndpi scn bif qptiff",
    "this image": "apng cin dds dib dpx hdr ico jxr pcx qoi sgi tga wdp xcf xisf",
}
UNSUPPORTED_REASONS = {
    name: f"{name} format is not supported; convert the file to TIFF or PNG" for name in _UNSUPPORTED_SUFFIXES
}
_REASONS_BY_SUFFIX = {
    f".{suffix}": UNSUPPORTED_REASONS[name]
    for name, suffixes in _UNSUPPORTED_SUFFIXES.items()
    for suffix in suffixes.split()
}

_SIGNATURE_SIZE = 64
_SIGNATURES = {
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "JPEG": rb"\xff\xd8\xff",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "WebP": rb"RIFF....WEBP",
    "AVIF": rb"....ftyp(?:....)*?avi[fs]",
    "JPEG XL": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "BMP": rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0",
    "EXR": rb"v/1\x01",
    "HEIC": rb"....ftyp(?:hei[cxms]|hev[cx]|mif1)",
    "GIF": rb"GIF8[79]a",
}


def get_unsupported_reason(path: Path) -> str | None:
    """Returns None unless the extension of `path` is that of an unsupported image format."""
    return _REASONS_BY_SUFFIX.get(path.suffix.lower())


def detect_format(path: Path) -> str | None:
    if path.exists() and not path.is_file():
        return None  # opening a FIFO would block
    with path.open("rb") as file:
        header = file.read(_SIGNATURE_SIZE)
    return next((name for name, pattern in _SIGNATURES.items() if re.match(pattern, header, re.DOTALL)), None)
