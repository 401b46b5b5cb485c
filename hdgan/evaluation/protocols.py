"""Named evaluation protocols, and the check of a result against the published setup. No torch import."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from hdgan.evaluation.config import MAX_SAMPLES, PAPER_SAMPLES, EvaluationConfig
from hdgan.evaluation.result import DEFAULT_PROTOCOL_NAME, Comparability, EvaluationProtocol
from hdgan.runtime.errors import UserError

SPLIT_SIZE_TOLERANCE = 0.01  # Copies of a dataset differ by a few unreadable or duplicate images.
SAMPLE_COUNT_TOLERANCE = 0.05  # The published scripts drop incomplete batches.
LOSSLESS_FORMATS = ("PNG", "BMP")


@dataclass(frozen=True)
class PublishedSplit:
    dataset: str
    image_count: int
    class_count: int | None  # None accepts any number of classes.


CUB_SPLIT = PublishedSplit("CUB", 2933, 50)
OXFORD_SPLIT = PublishedSplit("Oxford-102", 1155, 20)
COCO_SPLIT = PublishedSplit("COCO", 40_504, None)


def identify_split(image_count: int, class_count: int) -> PublishedSplit | None:
    """Return the published test split that has these counts, if any."""
    for split in (CUB_SPLIT, OXFORD_SPLIT, COCO_SPLIT):
        has_same_size = math.isclose(image_count, split.image_count, rel_tol=SPLIT_SIZE_TOLERANCE)
        if has_same_size and split.class_count in (None, class_count):
            return split
    return None


@dataclass(frozen=True)
class ProtocolSpec:
    """The settings that a protocol fixes. Empty fields leave the defaults of `EvaluationConfig` in place."""

    name: str
    metrics: tuple[str, ...] = ()  # Those that compare with published figures. They are also the default selection.
    size: int | None = None
    precision: str | None = None
    data: Mapping[str, Any] = field(default_factory=dict)  # `DataConfig` fields for the real images.
    passes: Mapping[PublishedSplit, int] = field(default_factory=dict)  # Samples per test image.
    fallback_sample_count: int | None = None  # For a test split that is not in `passes`.
    input_scaling: Mapping[str, str] = field(default_factory=dict)  # Metric name -> key of `features.INPUT_SCALINGS`.
    accepts_reference_statistics: bool = False

    def apply_defaults(self, config: EvaluationConfig, **defaults: Any) -> EvaluationConfig:
        """Return `config` with this protocol's settings, and `defaults`, in the fields that were not set explicitly."""
        if self.metrics:
            defaults = {"metrics": self.metrics, "references": MAX_SAMPLES} | defaults
        missing_values = {key: value for key, value in defaults.items() if key not in config.model_fields_set}
        return config.model_copy(update=missing_values)

    def get_sample_count(self, split: PublishedSplit | None, test_image_count: int) -> int | None:
        if split is None or split not in self.passes:
            return self.fallback_sample_count
        return self.passes[split] * test_image_count

    def check_comparability(
        self, actual: EvaluationProtocol, split: PublishedSplit | None, test_image_count: int
    ) -> Comparability:
        """Compare the settings that an evaluation `used` with those of the published figures."""
        if not self.metrics:
            return Comparability()
        deviations = []
        if split is None or split not in self.passes:
            datasets = ", ".join(published.dataset for published in self.passes)
            deviations.append(f"the test split ({test_image_count:,} images) is not that of {datasets}")
        else:
            expected_counts = self.passes[split] * test_image_count, PAPER_SAMPLES
            if not any(math.isclose(actual.samples, n, rel_tol=SAMPLE_COUNT_TOLERANCE) for n in expected_counts):
                deviations.append(f"the sample count is {actual.samples:,}, not {expected_counts[0]:,}")
        if actual.size != self.size:
            deviations.append(f"the image size is {actual.size} px, not {self.size}")
        if self.precision not in (None, actual.precision):
            deviations.append(f"the precision is {actual.precision}, not {self.precision}")
        if actual.references < test_image_count and not actual.reference_statistics:
            deviations.append(f"only {actual.references:,} of the {test_image_count:,} test images are references")
        if actual.file_format not in LOSSLESS_FORMATS:
            deviations.append(f"the samples are {actual.file_format} files, not PNG")
        return Comparability(
            comparable=not deviations,
            dataset=split.dataset if split else None,
            metrics=list(self.metrics),
            deviations=deviations,
        )


DEFAULT_PROTOCOL = ProtocolSpec(DEFAULT_PROTOCOL_NAME)
PROTOCOLS = {
    spec.name: spec
    for spec in (
        DEFAULT_PROTOCOL,
        # FID as reported by DM-GAN, DF-GAN and GALIP.
        ProtocolSpec(
            "dfgan",
            metrics=("fid",),
            size=256,
            precision="fp32",
            data={"fit": "crop", "margin": True},
            passes={CUB_SPLIT: 10, OXFORD_SPLIT: 15, COCO_SPLIT: 1},
            fallback_sample_count=PAPER_SAMPLES,
            input_scaling=dict.fromkeys(("fid", "kid", "precision", "recall"), "dfgan"),
            accepts_reference_statistics=True,
        ),
        # MS-SSIM as computed by the HDGAN authors' script, which reads 20 samples per class.
        ProtocolSpec(
            "hdgan",
            metrics=("ms_ssim_class_hdgan", "ms_ssim_hdgan"),
            size=256,
            data={"fit": "squash"},
            passes={CUB_SPLIT: 1, OXFORD_SPLIT: 1, COCO_SPLIT: 1},
        ),
    )
}


def get_protocol(name: str) -> ProtocolSpec:
    if name not in PROTOCOLS:
        raise UserError(f"Unknown protocol {name!r:.40}. Use {', '.join(PROTOCOLS)}.")
    return PROTOCOLS[name]
