"""DICOM files: what is refused from the header, what the header says, and the pixels."""

import re
from typing import IO

import imagecodecs
import numpy as np
import pydicom
from pydicom import Dataset, uid
from pydicom.datadict import dictionary_has_tag, dictionary_VR
from pydicom.dataelem import RawDataElement
from pydicom.encaps import generate_frames
from pydicom.pixels import pixel_array

from mammo_ray.imaging.raster import grey_levels
from mammo_ray.imaging.scan import CUT_SHORT, SPACING_RANGE_MM, Header, ImageError, Scan, look_up
from mammo_ray.imaging.voi import grey_table, values_of

_FOR_PROCESSING = {
    uid.DigitalMammographyXRayImageStorageForProcessing,
    uid.DigitalXRayImageStorageForProcessing,
}
_TOMOSYNTHESIS = {
    uid.BreastTomosynthesisImageStorage,
    uid.BreastProjectionXRayImageStorageForPresentation,
    uid.BreastProjectionXRayImageStorageForProcessing,
}
_OTHER_KIND_OF_IMAGE = re.compile(r"\b(CT|MR|US|PET|XA|Ultrasound|Tomography|Nuclear|Angiographic)\b")
# Terms of ImageType (PS3.3 C.8.11.7.1.4), with the makers' own.
_TOMOSYNTHESIS_TERMS = {"TOMOSYNTHESIS", "TOMO_PROJ", "TOMO", "PROJECTION", "VOLUME", "AXIAL"}
_SUBTRACTION_TERMS = {"SUBTRACTION", "RECOMBINED", "HIGH_ENERGY", "DES", "ADDITION"}
_SYNTHETIC = re.compile(r"GENERATED_2D|C-VIEW|V-PREVIEW|INSIGHT[ _]2D|TOMO_2D|(?<!TOMO)SYNTH")
# Where a tomosynthesis file keeps what a mammogram has at the top level.
_FUNCTIONAL_GROUPS = ("PixelMeasuresSequence", "FrameVOILUTSequence", "FrameAnatomySequence")
# SNOMED CT codes, then the SNOMED RT codes that older units write.
_VIEW_CODES = {
    "CC": ("399162004", "R-10242"),
    "MLO": ("399368009", "R-10226"),
    "ML": ("399260004", "R-10224"),
    "LM": ("399352003", "R-10228"),
    "LMO": ("399099002", "R-10230"),
    "FB": ("399196006", "R-10244"),
    "XCCL": ("399192008", "R-1024A"),
    "XCCM": ("399101009", "R-1024B"),
}
_MODIFIER_CODES = {
    "spot": ("399055006", "R-102D7"),
    "magnified": ("399163009", "R-102D6"),
    "implant": ("399209000", "R-102D5"),
}
_SPECIMEN_CODES = {"specimen": ("127457009", "G-8310")}
# How ImageType's terms for a biopsy begin (PS3.3 C.8.11.7.1.4).
_BIOPSY_TERMS = ("STEREO_", "TOMO_SCOUT", "PREFIRE", "POSTFIRE", "POSTBIOPSY", "POSTMARKER")
_END_OF_IMAGE = b"\xff\xd9"
# Contact views have a factor of about 1.07; magnification stands start at 1.5.
_MAGNIFIED_FROM = 1.3


def is_dicom(start: bytes) -> bool:
    """From a file's first 132 bytes. Without a preamble, it opens with an element of group 2 or 8."""
    return start[128:132] == b"DICM" or start[:2] in (b"\x02\x00", b"\x08\x00")


def read_attributes(file: IO[bytes], pixels: bool = False) -> Dataset:
    dataset = pydicom.dcmread(file, force=True, stop_before_pixels=not pixels)
    if "TransferSyntaxUID" not in dataset.file_meta:
        implicit = dataset.original_encoding[0]
        dataset.file_meta.TransferSyntaxUID = (
            uid.ImplicitVRLittleEndian if implicit else uid.ExplicitVRLittleEndian
        )
    for keyword in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        for frame in (dataset.get(keyword) or [])[:1]:
            for group in (item for name in _FUNCTIONAL_GROUPS for item in frame.get(name) or []):
                dataset.update({tag: group.get_item(tag) for tag in group.keys() - dataset.keys()})
    _use_decimal_points(dataset)
    return dataset


def _use_decimal_points(dataset: Dataset) -> None:
    """A unit set to a European locale writes commas, which pydicom refuses."""
    for element in list(dataset.values()):
        if not (isinstance(element, RawDataElement) and element.length < 256 and (text := element.value)):
            continue
        if b"," in text and dictionary_has_tag(element.tag) and dictionary_VR(element.tag) == "DS":
            # Beside decimal points, a comma can only separate values.
            dataset[element.tag] = element._replace(value=text.replace(b",", b"\\" if b"." in text else b"."))


def header_of(dataset: Dataset) -> Header:
    """Raises ImageError for anything but one processed, two-dimensional picture."""
    sop_class = dataset.get("SOPClassUID")
    terms = set(_text(dataset, "ImageType").split())
    from_tomosynthesis = sop_class in _TOMOSYNTHESIS or terms & _TOMOSYNTHESIS_TERMS
    if (from_tomosynthesis and not _is_synthetic(dataset)) or int(dataset.get("NumberOfFrames") or 1) > 1:
        raise ImageError("it is tomosynthesis or another multi-frame image. Use the 2-D mammogram.")
    if sop_class and _OTHER_KIND_OF_IMAGE.search(sop_class.name):
        raise ImageError(f"it is stored as {sop_class.name}, which no mammogram is. Use the 2-D mammogram.")
    if terms & _SUBTRACTION_TERMS:
        raise ImageError("it is a contrast subtraction or its high-energy half. Use the low-energy image.")
    if sop_class in _FOR_PROCESSING or _text(dataset, "PresentationIntentType") == "FOR PROCESSING":
        raise ImageError("it holds raw detector values (FOR PROCESSING). Use the FOR PRESENTATION image.")
    if not (dataset.get("Rows") and dataset.get("Columns")):
        raise ImageError("it is a DICOM file without an image, or is cut short. Use the mammogram's file.")
    if dataset.get("BitsAllocated") not in (1, 8, 16) or _text(dataset, "PhotometricInterpretation") in (
        "PALETTE COLOR",
        "",
    ):
        raise ImageError("its pixels are not grey levels of up to 16 bits. Use the original mammogram.")
    side = (
        _text(dataset, "ImageLaterality") or _text(dataset, "FrameLaterality") or _text(dataset, "Laterality")
    )
    return Header(
        width=int(dataset.Columns),
        height=int(dataset.Rows),
        spacing_mm=_spacing(dataset),
        vendor=str(dataset.get("Manufacturer") or "").strip() or None,
        laterality=side if side in ("L", "R") else None,
        view=_text(dataset, "ViewPosition") or next(iter(_coded(_views(dataset), _VIEW_CODES)), None),
        states_polarity=True,
    )


def special_views(dataset: Dataset) -> list[str]:
    """Which of spot, magnified, implant, synthetic, contrast and tomosynthesis this view is."""
    modifiers = [item for view in _views(dataset) for item in view.get("ViewModifierCodeSequence") or []]
    kinds = set(_coded([*modifiers, *(dataset.get("ViewModifierCodeSequence") or [])], _MODIFIER_CODES))
    if _magnification(dataset) >= _MAGNIFIED_FROM:
        kinds.add("magnified")
    if "SPOT" in _text(dataset, "PaddleDescription"):
        kinds.add("spot")
    if _text(dataset, "BreastImplantPresent") == "YES":
        kinds.add("implant")
    if {"LOW_ENERGY", "POST_CONTRAST"} & set(_text(dataset, "ImageType").split()):
        kinds.add("contrast")
    if _is_synthetic(dataset):
        kinds.add("synthetic")
    elif re.search(r"TOMO\w* (RECON|PROJ)", _text(dataset, "SeriesDescription")):
        kinds.add("tomosynthesis")
    return sorted(kinds)


def _is_synthetic(dataset: Dataset) -> bool:
    return bool(_SYNTHETIC.search(f"{_text(dataset, 'ImageType')} {_text(dataset, 'SeriesDescription')}"))


def _magnification(dataset: Dataset) -> float:
    return max(1, float(dataset.get("EstimatedRadiographicMagnificationFactor") or 1))


def is_from_a_biopsy(dataset: Dataset) -> bool:
    terms = _text(dataset, "ImageType").split()
    specimen = _text(dataset, "ViewPosition") == "SPECIMEN" or _coded(_views(dataset), _SPECIMEN_CODES)
    return bool(specimen) or any(term.startswith(_BIOPSY_TERMS) for term in terms)


def decode(file: IO[bytes]) -> Scan:
    dataset = read_attributes(file, pixels=True)
    header = header_of(dataset)
    if "PixelData" not in dataset:
        raise ImageError(CUT_SHORT)
    codes = _stored_codes(dataset)
    if codes.shape[:2] != (header.height, header.width):
        raise ImageError("its pixels do not have the size that its header states. Export it again.")
    if codes.ndim == 3:
        return Scan(grey_levels(codes, white=(1 << dataset.BitsStored) - 1), header)
    bits = int(dataset.BitsStored)
    # Only uncompressed pixels can carry stray high bits. A stream that is deeper than its header is right.
    if dataset.file_meta.TransferSyntaxUID in (*uid.JPEG2000TransferSyntaxes, *uid.JPEGTransferSyntaxes):
        signed = codes.dtype.kind == "i"
        if signed or dataset.get("PixelRepresentation") != 1:
            bits = max(bits, max(int(codes.max()), -1 - int(codes.min())).bit_length() + signed)
    codes = codes.astype(np.uint16, copy=False)
    return Scan(look_up(grey_table(dataset, codes, bits), codes), header)


def _stored_codes(dataset: Dataset) -> np.ndarray:
    syntax = dataset.file_meta.TransferSyntaxUID
    if not syntax.is_compressed:
        return pixel_array(dataset)
    frame = next(generate_frames(dataset.PixelData, number_of_frames=1))
    if syntax in (uid.JPEG2000Lossless, uid.JPEG2000):
        # The same OpenJPEG as pydicom's plug-ins, without their copies.
        return imagecodecs.jpeg2k_decode(frame, numthreads=1)
    # pydicom would choose GDCM for these, which can end the whole process on a damaged stream.
    if syntax in uid.JPEGTransferSyntaxes:
        return decode_jpeg(frame)
    if syntax in uid.JPEGLSTransferSyntaxes:
        _require_end(frame)
        return pixel_array(dataset, decoding_plugin="pyjpegls")
    return pixel_array(dataset, decoding_plugin="pydicom" if syntax == uid.RLELossless else "")


def decode_jpeg(stream: bytes) -> np.ndarray:
    """A baseline, 12-bit or lossless JPEG stream."""
    _require_end(stream)
    return imagecodecs.jpeg_decode(stream)


def _require_end(stream: bytes) -> None:
    # A decoder would fill a missing end with grey and say nothing.
    if _END_OF_IMAGE not in stream[-1024:]:
        raise ImageError(CUT_SHORT)


def _spacing(dataset: Dataset) -> tuple[float, float] | None:
    low, high = SPACING_RANGE_MM
    # The second is measured at the detector, where the breast's shadow is larger than the breast.
    for keyword, factor in (("PixelSpacing", 1), ("ImagerPixelSpacing", _magnification(dataset))):
        values = [float(value or 0) / factor for value in values_of(dataset, keyword)]
        if values and all(low <= value <= high for value in values):
            return values[-1], values[0]
    return None


def _text(dataset: Dataset, keyword: str) -> str:
    return " ".join(map(str, values_of(dataset, keyword))).strip().upper()


def _views(dataset: Dataset) -> list[Dataset]:
    return list(dataset.get("ViewCodeSequence") or [])


def _coded(items: list[Dataset], codes: dict[str, tuple[str, str]]) -> list[str]:
    found = {_text(item, "CodeValue") for item in items}
    return [name for name, values in codes.items() if found.intersection(values)]
