"""The skorch net that trains a masked network."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from skorch import NeuralNet
from skorch.callbacks import EarlyStopping

from .batches import BatchLoader, Minibatch

MAX_GRADIENT_NORM = 1.0


class SkorchNet(NeuralNet):
    """A `skorch.NeuralNet` that is fitted to the minibatches of a `BatchLoader`."""

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the module only as `module_`, which skorch can remap to the CPU."""
        state = super().__getstate__()
        return state | {"module": type(self.module_)}

    def get_default_callbacks(self) -> list[tuple[str, Any]]:
        return [
            pair for pair in super().get_default_callbacks() if pair[0] != "print_log"
        ]

    def get_split_datasets(
        self, X: BatchLoader, y: None = None, **fit_params: Any
    ) -> tuple[BatchLoader, Any]:
        return X, X.validation

    def get_iterator(
        self, dataset: Iterable[Minibatch], training: bool = False
    ) -> Iterable[Minibatch]:
        return dataset

    def partial_fit(self, X: BatchLoader, y: None = None, **_: Any) -> "SkorchNet":
        """Run the loader's remaining steps. Unlike in skorch, Ctrl-C propagates."""
        self.notify("on_train_begin", X=X, y=y)
        try:
            while X.remaining_steps:
                self.fit_loop(X, epochs=1)
        except KeyboardInterrupt:  # EarlyStopping raises it too
            stoppers = (c for _, c in self.callbacks_ if isinstance(c, EarlyStopping))
            if not any(stopper.misses_ >= stopper.patience for stopper in stoppers):
                raise
        self.notify("on_train_end", X=X, y=y)
        self.module_.eval()
        return self

    def run_single_epoch(
        self,
        iterator: Iterable[Minibatch] | None,
        training: bool,
        prefix: str,
        step_fn: Callable[..., dict[str, Any]],
        **fit_params: Any,
    ) -> None:
        """Run skorch's epoch, but do not synchronize with a GPU until it ends."""
        if iterator is None:
            return
        self._set_training(training)
        records, name = [], f"{prefix}_loss"
        for batch in iterator:
            self.notify("on_batch_begin", batch=batch, training=training)
            step = step_fn(batch, **fit_params)
            records.append(self.history[-1]["batches"][-1])
            loss = step["loss"].detach()
            records[-1][name] = loss.item() if loss.is_cpu else loss
            records[-1][f"{prefix}_batch_size"] = self.batch_size
            self.notify("on_batch_end", batch=batch, training=training, **step)
        for record in records:
            record[name] = float(record[name])
        self.history.record(f"{prefix}_batch_count", len(records))

    def train_step_single(self, batch: Minibatch, **fit_params: Any) -> dict[str, Any]:
        inputs, targets = batch
        y_pred = self.module_(inputs)
        loss = self.criterion_(y_pred, targets)
        loss.backward()
        parameters = [
            p for group in self.optimizer_.param_groups for p in group["params"]
        ]
        torch.nn.utils.clip_grad_norm_(parameters, MAX_GRADIENT_NORM, foreach=True)
        return {"loss": loss, "y_pred": y_pred}
