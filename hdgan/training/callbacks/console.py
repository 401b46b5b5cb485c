"""What training prints: its settings, its progress, each evaluation's scores and a closing summary."""

import shlex
from collections import deque
from datetime import timedelta

from tqdm import tqdm

from hdgan.runtime.files import read_json
from hdgan.runtime.plugins import list_loaded_plugins
from hdgan.runtime.progress import logger, make_progress_bar
from hdgan.training.callbacks.base import Callback, LoopState
from hdgan.training.callbacks.evaluation import BEST_SCORE_PATH

BAR_FORMAT = "Training {percentage:3.0f}%|{bar:8}| {desc}"
SPEED_WINDOW_STEPS = 50  # A mean over the whole run would hide the cost of a newly activated scale.


class ConsoleCallback(Callback):
    def on_train_start(self, state: LoopState) -> None:
        config, trainer = state.config, state.trainer
        action = f"Resuming at step {state.step}" if state.step else "Training"
        image_count = f"{len(state.context.dataset.train):,}"
        logger.info("%s on %s, with %s images, in %s", action, trainer.hardware, image_count, state.run_directory)
        if trainer.hardware.device.type == "cuda":
            logger.info("CUDA graphs (train.cuda_graphs): %s.", "on" if trainer.graph_runner else "off")
        logger.info("Recipe: %s. Scales: %s px.", config.recipe.name, ", ".join(map(str, config.model.scales)))
        counts = (
            sum(w.numel() for w in network.parameters()) for network in (trainer.generator, trainer.discriminator)
        )
        logger.info("Parameters: %s in the generator, %s in the discriminators.", *(f"{count:,}" for count in counts))
        budgets = " or ".join(state.context.schedule.get_progress_by_budget(state.train_state))
        logger.info("Budget: %s, at %d images a step.", budgets, config.train.batch_size)
        self._losses_text = ""
        self._history = deque([(state.train_state.seconds, state.progress)], maxlen=SPEED_WINDOW_STEPS)
        self._bar = make_progress_bar(None, "", total=1.0, initial=state.progress, miniters=0, bar_format=BAR_FORMAT)

    def on_step_end(self, state: LoopState) -> None:
        if state.should_log:
            self._losses_text = ", D {d:.2f}, G {g:.2f}".format(**state.losses)
        if state.metrics:
            scores = ", ".join(f"{name} {value:.4g}" for name, value in state.metrics.items())
            logger.info("Scores at step %d: %s", state.step, scores)
        seconds, progress = state.train_state.seconds, state.progress
        start_seconds, start_progress = self._history[0]
        throughput = len(self._history) * state.config.train.batch_size / (seconds - start_seconds)
        remaining = tqdm.format_interval(max(0, 1 - progress) * (seconds - start_seconds) / (progress - start_progress))
        self._history.append((seconds, progress))
        total = f"{'~' if state.config.train.max_minutes else ''}{max(state.step, round(state.step / progress))}"
        text = f"{remaining} left, step {state.step}/{total}, epoch {state.epoch:.1f}, {throughput:.1f} images/s"
        self._bar.set_description_str(text + self._losses_text, refresh=False)
        self._bar.update(min(progress, 1) - self._bar.n)

    def on_train_end(self, state: LoopState) -> None:
        self.close()
        directory, duration = state.run_directory, timedelta(seconds=round(state.train_state.seconds))
        logger.info("Finished at step %d, epoch %.1f, after %s of training.", state.step, state.epoch, duration)
        logger.info("Final model: %s", directory / "model")
        if (score_path := directory / BEST_SCORE_PATH).exists():
            best_score = read_json(score_path)
            score = f"{best_score['protocol']['metric']} {best_score['value']:.4g} at step {best_score['step']}"
            logger.info("Best model: %s (%s)", score_path.parent, score)
        plugin_options = [argument for source in list_loaded_plugins() for argument in ("--plugin", source)]
        logger.info("Next:")
        for command, *arguments in (["generate", "CAPTION", "--out", "images"], ["evaluate"], ["serve"]):
            logger.info("  %s", shlex.join(["hdgan", command, str(directory), *arguments, *plugin_options]))

    def close(self) -> None:
        self._bar.close()
