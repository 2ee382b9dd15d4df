"""Made-up RTSTRUCT, SEG and label map files, and a small study for them to lie on."""

import io

import numpy as np
import SimpleITK as sitk
from PIL import Image
from pydicom import dcmwrite, uid
from pydicom.dataset import FileMetaDataset

from tests.builders import AXIAL, ct_slice, dicom, item
from tests.common import noise, write

SHAPE = (12, 16)
SLICES = 4


def write_study(folder):
    """Patients "ann" and "bob" with a CT each, in the same place. Pixel (x, y) of slice k lies at (x, y, 2 k)."""
    for number, patient in enumerate(["ann", "bob"], 1):
        for k in range(SLICES):
            uids = {
                "StudyInstanceUID": f"1.{number}",
                "SeriesInstanceUID": f"2.{number}",
                "FrameOfReferenceUID": f"3.{number}",
            }
            own = {"SOPInstanceUID": f"4.{number}.{k}", "SOPClassUID": uid.CTImageStorage, "PatientID": patient}
            write(folder / f"case{number}/{k}.dcm", ct_slice(noise(k, SHAPE), 2 * k, **uids, **own))
    write(
        folder / "xray.dcm",
        dicom(noise(9, SHAPE), SOPInstanceUID="5.1", StudyInstanceUID="1.3", SeriesInstanceUID="2.3"),
    )
    return folder


def write_stack(folder, number, depths=(0, 2, 4, 6), shape=SHAPE, **elements):
    """Files 0.dcm and on, of a CT whose UIDs end in `number`. An element may be a function of the slice's number."""
    for k, z in enumerate(depths):
        uids = {
            "StudyInstanceUID": f"1.{number}",
            "SeriesInstanceUID": f"2.{number}",
            "SOPInstanceUID": f"4.{number}.{k}",
        }
        usual = uids | {
            "FrameOfReferenceUID": f"3.{number}",
            "SOPClassUID": uid.CTImageStorage,
            "InstanceNumber": k + 1,
        }
        own = {name: value(k) if callable(value) else value for name, value in elements.items()}
        write(folder / f"{k}.dcm", ct_slice(noise(100 * number + k, shape), z, **usual | own))
    return folder


def save_picture(path, array, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (array if isinstance(array, Image.Image) else Image.fromarray(array)).save(path, **options)
    return path


def rectangle(x0, y0, x1, y1, z):
    """A contour round the pixels from (x0, y0) up to (x1, y1)."""
    return [(x - 0.5, y - 0.5, z) for x, y in [(x0, y0), (x1, y0), (x1, y1), (x0, y1)]]


def rtstruct(structures, frame="3.1", series=None, images=(), kind="CLOSED_PLANAR", **elements):
    """`structures` is a list of a name and its contours. `images` are UIDs, or a function that gives a contour's."""
    study = item(RTReferencedSeriesSequence=[item(SeriesInstanceUID=series)] if series else [])

    def contour(points):
        uids = images(points) if callable(images) else images
        references = [item(ReferencedSOPInstanceUID=image) for image in uids]
        shape = kind if len(points) > 1 else "POINT"
        return item(
            ContourImageSequence=references, ContourGeometricType=shape, ContourData=np.ravel(points).round(6).tolist()
        )

    data = item(
        SpecificCharacterSet="ISO_IR 192",
        SOPClassUID=uid.RTStructureSetStorage,
        SOPInstanceUID="9.1",
        Modality="RTSTRUCT",
        **elements,
        ReferencedFrameOfReferenceSequence=[item(FrameOfReferenceUID=frame, RTReferencedStudySequence=[study])],
        StructureSetROISequence=[
            item(ROINumber=n, ROIName=name, ReferencedFrameOfReferenceUID=frame)
            for n, (name, _) in enumerate(structures, 1)
        ],
        ROIContourSequence=[
            item(ReferencedROINumber=n, ContourSequence=list(map(contour, contours)))
            for n, (_, contours) in reversed(list(enumerate(structures, 1)))
        ],
    )
    data.file_meta = FileMetaDataset()
    data.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    file = io.BytesIO()
    dcmwrite(file, data, enforce_file_format=True)
    return file.getvalue()


def seg(frames, positions, kind="FRACTIONAL", spacing=(1, 1), between=2, cosines=AXIAL, frame="3.1", top=1, **more):
    """A SEG of 8-bit frames that names no image. Its segments are "one" and "two"; all frames are of the first."""
    measures = item(PixelSpacing=list(spacing), SpacingBetweenSlices=between, SliceThickness=between)
    segment = [] if kind == "LABELMAP" else [item(ReferencedSegmentNumber=1)]
    shared = item(
        PixelMeasuresSequence=[measures],
        PlaneOrientationSequence=[item(ImageOrientationPatient=cosines)],
        SegmentIdentificationSequence=segment,
    )
    return dicom(
        np.asarray(frames, np.uint8),
        Modality="SEG",
        **more,
        FrameOfReferenceUID=frame,
        SegmentationType=kind,
        MaximumFractionalValue=top,
        SegmentSequence=[item(SegmentNumber=n, SegmentLabel=name) for n, name in enumerate(["one", "two"], 1)],
        SharedFunctionalGroupsSequence=[shared],
        PerFrameFunctionalGroupsSequence=[
            item(PlanePositionSequence=[item(ImagePositionPatient=list(p))]) for p in positions
        ],
    )


def label_map(path, voxels, origin=(0, 0, 0), spacing=(1, 1, 2), axes=None):
    """`axes` is the orientation to store it in, such as "RSP"."""
    image = sitk.GetImageFromArray(np.asarray(voxels))
    image.SetOrigin(origin)
    image.SetSpacing(spacing)
    path.parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(sitk.DICOMOrient(image, axes) if axes else image, path)
    return path
