"""Text formatting of evaluation results."""

from collections.abc import Sequence

from hdgan.evaluation.registry import BUILTIN_METRICS, COPYING_METRIC
from hdgan.evaluation.result import DEFAULT_PROTOCOL_NAME, EvaluationProtocol, Result, Score

FEATURE_LEAKAGE_NOTE = "! The model trained against this metric's network, which biases the score in its favor."


def format_result(result: Result) -> str:
    notes = format_notes(result)
    if score := result.metrics.get(COPYING_METRIC):
        notes.insert(0, f"The closest pairs: {score.details['picture']}")
    return "\n".join([format_protocol(result.protocol), "", format_table(get_score_rows(result)), "", *notes])


def get_score_rows(result: Result) -> list[tuple[str, ...]]:
    """Return a header and a row per metric."""
    rows: list[tuple[str, ...]] = [("metric", "better", "value [95% interval]", "real images", "")]
    for name, score in result.metrics.items():
        real = f"{score.real} ({score.real.samples:,} {score.real.split})" if score.real else ""
        details = _format_details(score) if name in BUILTIN_METRICS else ""
        rows.append((name, score.better, format_score(score), real, details))
    return rows


def format_notes(result: Result) -> list[str]:
    notes = [FEATURE_LEAKAGE_NOTE] if any(score.trained_against for score in result.metrics.values()) else []
    notes += [f"No {name}: it {reason}." for name, reason in result.skipped.items()]
    return [*notes, _format_comparability(result)]


def format_protocol(protocol: EvaluationProtocol) -> str:
    references = f"{protocol.references:,} {protocol.split} images"
    if protocol.reference_statistics:
        references += f" (fid: the statistics file with SHA-256 {protocol.reference_statistics[:12]})"
    settings = [
        f"{protocol.samples:,} samples at {protocol.size} px against {references}",
        protocol.seed is not None and f"seed {protocol.seed}",
        protocol.precision,
        protocol.file_format,
        protocol.name != DEFAULT_PROTOCOL_NAME and f"protocol {protocol.name}",
    ]
    return ", ".join(setting for setting in settings if setting)


def format_score(score: Score) -> str:
    return f"{score} !" if score.trained_against else str(score)


def format_table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows)


def _format_comparability(result: Result) -> str:
    protocol, published = result.protocol, result.protocol.published
    metrics = [name for name in published.metrics if name in result.metrics]
    if not published.comparable:
        return f"Not comparable with published figures: {'; '.join(published.deviations)}."
    if not metrics:
        return f"Not comparable with published figures, which use {' and '.join(published.metrics)}."
    sentence = f"Comparable with published figures on {published.dataset}: {', '.join(metrics)}."
    if "fid" in metrics and not protocol.reference_statistics:
        sentence += " The references were computed from the test split, not read from the authors' statistics file."
    return sentence


def _format_details(score: Score) -> str:
    match score.details:
        case {"tripped": is_detected}:
            return "DETECTED: significantly close to training images" if is_detected else "not detected"
        case {"held_out_accuracy": accuracy}:
            return f"held-out accuracy {accuracy:.1%}"
        case {"unrelated": unrelated}:
            return f"unrelated samples {unrelated:.4f}"
        case {"chance": chance}:
            return f"chance {chance:.4f}"
        case {"dropped_fraction": fraction}:
            return f"{fraction:.0%} of the pairs dropped as NaN"
    return ""
