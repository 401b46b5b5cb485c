"""Evaluation during training, and the selection of `best/`."""

from hdgan.evaluation.evaluate import evaluate
from hdgan.evaluation.registry import is_higher_better
from hdgan.evaluation.result import Result
from hdgan.inference.pipeline import TextToImagePipeline
from hdgan.inference.serialization import load_model, save_model
from hdgan.runtime.errors import UserError
from hdgan.runtime.files import read_json, write_json
from hdgan.runtime.progress import logger
from hdgan.training.callbacks.base import Callback, LoopState

BEST_SCORE_PATH = "best/score.json"


class EvaluationCallback(Callback):
    """Fills `state.metrics`, and keeps the best model. A failure is logged, and training continues."""

    def __init__(self) -> None:
        self._warnings: set[str] = set()

    def on_step_end(self, state: LoopState) -> None:
        if not state.should_evaluate:
            return
        try:
            with state.context.clock.pause():
                result = _evaluate_model(state.get_model(), state)
                _save_if_best(result, state)
        except KeyboardInterrupt:  # The loop has recorded the signal, and still has to save.
            pass
        except Exception as error:
            has_traceback = not isinstance(error, UserError | OSError)
            self._warn_once(f"Training continues without evaluation: {error}", has_traceback)
        else:
            for name, reason in result.skipped.items():
                self._warn_once(f"Training continues without {name}, which {reason}.")
            state.metrics.update({name: score.value for name, score in result.metrics.items()})

    def _warn_once(self, message: str, has_traceback: bool = False) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            logger.warning(message, exc_info=has_traceback)


def _evaluate_model(model: TextToImagePipeline, state: LoopState) -> Result:
    """The test split is never used: selecting `best/` on it would bias that model's test scores."""
    config, dataset = state.config, state.context.dataset
    return evaluate(model, dataset, config.evaluate, model.hardware, "val" if dataset.val else "train", config.plugins)


def _save_if_best(result: Result, state: LoopState) -> None:
    name = state.config.evaluate.best_by or state.config.evaluate.metrics[0]
    if name not in result.metrics:
        return
    model, path = state.get_model(), state.run_directory / BEST_SCORE_PATH
    protocol = result.protocol.get_common_fields() | {"metric": name, **result.protocol.metrics[name]}
    value, best_score = result.metrics[name].value, read_json(path) if path.exists() else {}
    if best_score and best_score["protocol"] != protocol:  # Scores of different protocols are not comparable.
        rescored = _evaluate_model(load_model(path.parent, model.hardware), state)
        write_json(path, best_score := best_score | {"value": rescored.metrics[name].value, "protocol": protocol})
    sign = 1 if is_higher_better(name) else -1
    if not best_score or sign * value >= sign * best_score["value"]:
        save_model(model, path.parent)
        write_json(path, {"step": state.step, "value": value, "protocol": protocol})
