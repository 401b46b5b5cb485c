"""Accounting for a dataset: which files were read, and what was skipped and why."""

from dataclasses import dataclass, field


@dataclass
class ReadReport:
    """Each entry of a list has the form "name: reason"."""

    layout: str
    is_published: bool
    caption_source: str = ""
    skipped_images: list[str] = field(default_factory=list)
    skipped_captions: list[str] = field(default_factory=list)  # An entry can cover several captions.
    skipped_caption_count: int = 0
    ignored_files: list[str] = field(default_factory=list)  # Tables and archives that are not caption sources.

    def skip_image(self, name: str, reason: str, caption_count: int = 0) -> None:
        self.skipped_images.append(f"{name}: {reason}")
        self.skip_captions(name, reason, caption_count)

    def skip_captions(self, location: str, reason: str, count: int = 1) -> None:
        if count:
            self.skipped_captions.append(f"{location}: {reason}" + (f" ({count:,} captions)" if count > 1 else ""))
            self.skipped_caption_count += count
