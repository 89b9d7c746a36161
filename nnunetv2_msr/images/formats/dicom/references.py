"""Finds the series that a DICOM-SEG or RTSTRUCT references."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.discovery_types import Source
from nnunetv2_msr.images.formats.dicom.discovery import SeriesSource
from nnunetv2_msr.images.formats.dicom.segmentation import DicomSegmentation
from nnunetv2_msr.images.scans import Scan

type OpenSource = Callable[[Source], Scan | None]


def _try_open(source: Source) -> Scan | None:
    """Return None for an invalid source, which reports its error when its case is read."""
    try:
        return source.open()
    except UserError:
        return None


def _select_best(sources: list[SeriesSource], get_score: Callable[[SeriesSource], float]) -> list[SeriesSource]:
    scores = list(map(get_score, sources)) if len(sources) > 1 else [0] * len(sources)
    best_score = max(scores, default=0)
    return [source for source, score in zip(sources, scores, strict=True) if score == best_score]


def _select_series(
    segmentation: DicomSegmentation, candidates: list[SeriesSource], open_source: OpenSource
) -> list[SeriesSource]:
    def score_geometry(source: Source) -> int:
        # An invalid series stays a candidate, so that its labels do not move to another patient.
        scan = open_source(source)
        return 2 * segmentation.is_on_slices(scan) + segmentation.has_overlap(scan) if scan else 3

    def has_referenced_instance(source: SeriesSource) -> bool:
        return any(header.instance_uid in segmentation.instance_uids for header in source.headers)

    if patient := segmentation.patient_hash:
        candidates = [source for source in candidates if source.headers[0].patient_hash in (0, patient)]
    candidates = _select_best(_select_best(candidates, has_referenced_instance), score_geometry)
    directories = set(segmentation.file.parents)
    return _select_best(candidates, lambda source: len(directories.intersection(source.files[0].parents)))


def match_dicom_segmentations(segmentations: Sequence[Source], scans: Sequence[Source]) -> list[list[Source]]:
    """Return, for each of `segmentations`, the series among `scans` that it references. Several are a tie.

    Candidates have a referenced series or instance UID or, if the file references neither, its frame of reference.
    Anonymizers repeat all of these, so PatientID decides between candidates, then the geometry, then the directory.
    """
    series = [source for source in scans if isinstance(source, SeriesSource)]
    indices_by_uid = defaultdict(set)
    for index, source in enumerate(series):
        for header in source.headers:
            for uid in (header.series_uid, header.instance_uid, header.frame_of_reference_uid):
                indices_by_uid[uid].add(index)
    open_source = cache(_try_open)
    matches: list[list[Source]] = [[] for _ in segmentations]
    for match, segmentation in zip(matches, map(_try_open, segmentations), strict=True):
        if isinstance(segmentation, DicomSegmentation):
            uids = (segmentation.series_uids | segmentation.instance_uids) or segmentation.frame_of_reference_uids
            indices = sorted({index for uid in uids for index in indices_by_uid[uid]})
            match += _select_series(segmentation, [series[index] for index in indices], open_source)
    return matches
