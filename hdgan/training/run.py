"""The run directory: its lock, its stored config, resume validation and provenance."""

import json
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml

from hdgan.data.dataset import PreparedDataset
from hdgan.runtime.compose import flatten_dict
from hdgan.runtime.errors import UserError
from hdgan.runtime.files import atomic_directory, lock_directory, read_json, read_yaml, write_json, write_text
from hdgan.runtime.plugins import list_loaded_plugins
from hdgan.training.checkpoint import CheckpointManager
from hdgan.training.config import MUTABLE_ON_RESUME, RunConfig
from hdgan.training.migration import CONFIG_FORMAT, migrate_config

RUN_ENTRY_NAMES = (
    "config.yaml",
    "provenance.json",
    "metrics.jsonl",
    "tensorboard",
    "samples",
    "checkpoints",
    "model",
    "best",
)
ARCHIVED_ENTRY_NAMES = ("config.yaml", "provenance.json", "metrics.jsonl", "model", "evaluations")


@dataclass(frozen=True)
class RunDirectory:
    path: Path

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    @property
    def checkpoints(self) -> CheckpointManager:
        return CheckpointManager(self / "checkpoints")

    def has_config(self) -> bool:
        return (self / "config.yaml").is_file()

    def read_config(self) -> RunConfig:
        path = self / "config.yaml"
        if not self.has_config():
            raise UserError(f"{self.path} is not a run directory: it has no config.yaml. Start one with `hdgan train`.")
        return RunConfig.parse(migrate_config(read_yaml(path), path), path)

    def write_config(self, config: RunConfig) -> None:
        values = {"format": CONFIG_FORMAT} | config.to_dict()
        write_text(self / "config.yaml", yaml.safe_dump(values, sort_keys=False, allow_unicode=True))

    @contextmanager
    def acquire_lock(self, config: RunConfig, resume: bool) -> Iterator[None]:
        """Lock the directory for one training process, if it is unused or `config` continues the run in it."""
        self._check_usable(config, resume)
        is_new_directory, lock = not self.path.exists(), ExitStack()
        lock.enter_context(
            lock_directory(self.path, f"Another process is training in {self.path}. Stop it, or use another --out.")
        )
        try:
            self._check_usable(config, resume)
            # Written before the data is prepared, so that a run that is killed while preparing can resume.
            if is_new_run := not self.has_config():
                self.write_config(config)
            try:
                yield
            except Exception, KeyboardInterrupt:
                # A run that never began must not block the corrected command.
                if is_new_run and not (self / "provenance.json").exists():
                    (self / "config.yaml").unlink()
                raise
        finally:
            lock.close()
            if is_new_directory and {path.name for path in self.path.iterdir()} <= {".lock"}:
                (self / ".lock").unlink(missing_ok=True)
                self.path.rmdir()

    def _check_usable(self, config: RunConfig, resume: bool) -> None:
        if not self.has_config():
            if names := [name for name in RUN_ENTRY_NAMES if (self / name).exists()]:
                raise UserError(
                    f"{self.path} already holds {names[0]}, which training would replace. Use another --out."
                )
            return
        # Repeating the command of a run that failed before its first checkpoint loses nothing.
        is_retry = not self.checkpoints.list_paths() and not (self / "model").exists() and not self.diff_config(config)
        if not resume and not is_retry:
            raise UserError(f"{self.path} already holds a run. Continue it with `hdgan resume`, or use another --out.")
        stored = self.read_config()
        old_soap_rate, new_soap_rate = (r.soap_rate * r.discriminator_lr_ratio for r in (stored.recipe, config.recipe))
        if new_soap_rate > old_soap_rate * (1 + 1e-9) and config.recipe.soap_rate <= stored.recipe.soap_rate:
            raise UserError(
                f"These learning rates would raise the critics' SOAP rate from {old_soap_rate:.3g} to "
                f"{new_soap_rate:.3g}, and a resumed run can only lower a rate. Lower recipe.soap_rate too."
            )
        for key, old, new in self.diff_config(config):
            if key in stored.recipe.learning_rates:
                old_rate, new_rate = stored.recipe.learning_rates[key], config.recipe.learning_rates[key]
                if not 0 < new_rate <= old_rate:
                    raise UserError(
                        f"The run in {self.path} has {key}={old_rate}, which cannot change to {new_rate}: a resumed "
                        "run can only lower a learning rate, to a value above 0. For another rate, start a new run."
                    )
            elif not key.startswith(MUTABLE_ON_RESUME) and not _is_mutable_plugin_key(key, stored, config):
                raise UserError(
                    f"The run in {self.path} has {key}={old}, which cannot change to {new} after it has begun. "
                    "Omit that change, or start a new run."
                )

    def diff_config(self, config: RunConfig) -> list[tuple[str, Any, Any]]:
        """Return each key that differs between the stored config, if any, and `config`, with both values."""
        if not self.has_config():
            return []
        old, new = flatten_dict(self.read_config().to_dict()), flatten_dict(config.to_dict())
        return [(key, old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)]

    def load_latest_checkpoint(self) -> dict[str, Any] | None:
        state = self.checkpoints.load_latest()
        if state is None and (self / "model").exists():
            raise UserError(
                f"The checkpoints of {self.path} are missing, and starting again would replace its model. "
                "Restore them, or start a new run."
            )
        return state

    def check_data(self, dataset: PreparedDataset) -> None:
        """Raise UserError unless `dataset` has the files, or the pixels and captions, that provenance.json records."""
        if (path := self / "provenance.json").exists():
            provenance = read_json(path)
            if provenance.get("data") != dataset.key and provenance.get("files") != dataset.source_fingerprint:
                raise UserError(
                    f"The images or captions have changed since the run in {self.path} began. "
                    "Point --data at the original ones, or start a new run."
                )

    def archive_finished_run(self, step: int) -> Path:
        """Copy the run as it finished at `step` to finished/step_N, which is itself a run directory. Return that."""
        destination = self / "finished" / f"step_{step:09}"
        if destination.exists():
            return destination
        with atomic_directory(destination) as partial_directory:
            for source in [self.checkpoints.get_path(step), *(self / name for name in ARCHIVED_ENTRY_NAMES)]:
                if source.exists():
                    target = partial_directory / source.relative_to(self.path)
                    target.parent.mkdir(parents=True, exist_ok=True)
                    (shutil.copytree if source.is_dir() else shutil.copy)(source, target)
        return destination

    def write_provenance(self, config: RunConfig, dataset: PreparedDataset, hardware: str, step: int) -> None:
        """Write provenance.json, or append this start and its config changes. Call it before `write_config`."""
        path = self / "provenance.json"
        start_record = {
            "version": metadata.version("hdgan"),
            "commit": _get_commit(),
            "command": sys.argv,
            "hardware": hardware,
            "plugins": list_loaded_plugins(),
        }
        if path.exists():
            changes = {key: {"from": old, "to": new} for key, old, new in self.diff_config(config)}
            provenance = read_json(path)
            start_records = [*provenance.get("resumed", []), start_record | {"step": step, "changes": changes}]
            write_json(path, provenance | {"resumed": start_records})
        else:
            write_json(path, {**start_record, "data": dataset.key, "files": dataset.source_fingerprint, "resumed": []})


def _is_mutable_plugin_key(key: str, stored: RunConfig, config: RunConfig) -> bool:
    """Test for a setting that a plugin has gained or lost, or for one of a component that only observes training."""
    section, _, name = key.partition(".")
    observer_names = *config.train.callbacks, *config.log.backends, *config.evaluate.metrics
    is_in_both = key in flatten_dict(stored.to_dict()).keys() & flatten_dict(config.to_dict()).keys()
    return section == "plugins" and (not is_in_both or name.partition(".")[0] in observer_names)


def _get_commit() -> str | None:
    """Return hdgan's own commit, if it runs from a checkout or was installed from a git URL."""
    root = Path(__file__).resolve().parents[2]
    if not (root / ".git").exists():
        direct_url = json.loads(metadata.distribution("hdgan").read_text("direct_url.json") or "{}")
        return direct_url.get("vcs_info", {}).get("commit_id")
    try:
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        return subprocess.run(command, cwd=root, capture_output=True, text=True).stdout.strip() or None
    except OSError:
        return None
