"""skorch callbacks for the learning rate, early stopping and progress.

No callback refers to the `BatchLoader`, so a net can be pickled during training.
"""

import copy
from typing import Any

from skorch.callbacks import Callback, LRScheduler
from tqdm import tqdm

from .batches import BatchLoader

WARMUP_STEPS = 30
# The final fraction of the steps, in which the learning rate decays to zero.
DECAY_FRACTION = 0.4
# Early stopping waits at least this many epochs for an improvement.
MIN_STALLED_EPOCHS = 4


class TrapezoidalSchedule(Callback):
    """Linear warmup, a constant learning rate, and linear decay to zero.

    It is disabled if the net has an `LRScheduler`.
    """

    def on_train_begin(self, net: Any, **_: Any) -> None:
        self.step_ = 0
        self.is_enabled_ = not any(
            isinstance(callback, LRScheduler) for _, callback in net.callbacks_
        )

    def on_epoch_begin(self, net: Any, dataset_train: BatchLoader, **_: Any) -> None:
        self.n_steps_ = self.step_ + dataset_train.remaining_steps

    def on_batch_begin(self, net: Any, training: bool, **_: Any) -> None:
        if training and self.is_enabled_:
            remaining = 1 - self.step_ / self.n_steps_
            self.step_ += 1
            factor = min(self.step_ / WARMUP_STEPS, 1, remaining / DECAY_FRACTION)
            for group in net.optimizer_.param_groups:
                group["lr"] = net.lr * factor


class RestoreBestWeights(Callback):
    """Restores the weights with the lowest validation loss, initial weights included.

    Later weights are preferred if their loss is within `tolerance` of the lowest.
    """

    def __init__(self, tolerance: float = 0) -> None:
        self.tolerance = tolerance

    def on_train_begin(self, net: Any, X: Any, **_: Any) -> None:
        self.best_loss_ = float(net.validation_step(X.validation[0])["loss"])
        self._save_weights(net)

    def on_epoch_end(self, net: Any, **_: Any) -> None:
        if (loss := net.history[-1, "valid_loss"]) <= self.best_loss_ + self.tolerance:
            self.best_loss_ = min(self.best_loss_, loss)
            self._save_weights(net)

    def on_train_end(self, net: Any, **_: Any) -> None:
        self._restore_weights(net)

    def _save_weights(self, net: Any) -> None:
        self.best_epoch_ = len(net.history)
        self.best_weights_ = copy.deepcopy(net.module_.state_dict())

    def _restore_weights(self, net: Any) -> None:
        if self.best_weights_:
            net.module_.load_state_dict(self.best_weights_)
            self.best_weights_ = {}


class EarlyStoppingWithRefit(RestoreBestWeights):
    """Stops early, and then runs the schedule's decay phase on all rows.

    When the validation loss stalls, or the decay phase is due, the best weights are
    restored and the validation rows join the training rows.
    """

    def on_epoch_end(self, net: Any, **datasets: Any) -> None:
        loader, n_epochs = datasets["dataset_train"], len(net.history)
        if loader.refit_source is None:
            return
        super().on_epoch_end(net)
        # The decay phase has this many steps for each epoch before it.
        decay_steps = DECAY_FRACTION / (1 - DECAY_FRACTION) * loader.steps_per_epoch
        max_stalled_epochs = max(MIN_STALLED_EPOCHS, self.best_epoch_ / 3)
        is_stalled = n_epochs - self.best_epoch_ >= max_stalled_epochs
        if is_stalled or loader.remaining_steps <= decay_steps * n_epochs:
            self._restore_weights(net)
            loader.start_refit(round(decay_steps * max(self.best_epoch_, 1)))


class StepProgressBar(Callback):
    """One progress bar for the steps of all epochs."""

    def __getstate__(self) -> dict[str, Any]:
        return {}  # a tqdm bar cannot be pickled

    def on_train_begin(self, net: Any, X: BatchLoader, **_: Any) -> None:
        self.bar_ = tqdm(total=X.remaining_steps, desc="Training", unit="step")

    def on_epoch_end(self, net: Any, dataset_train: BatchLoader, **_: Any) -> None:
        self.bar_.set_postfix(loss=net.history[-1, "train_loss"], refresh=False)
        n_steps = net.history[-1, "train_batch_count"]
        self.bar_.total = self.bar_.n + n_steps + dataset_train.remaining_steps
        self.bar_.update(n_steps)

    def on_train_end(self, net: Any, **_: Any) -> None:
        self.bar_.close()
