"""The saved form of a trained net."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from skorch.history import History

from .._distributions.network import Network
from .._inference.approximate.propagation import MAX_ROUNDS
from .._model.serialization import check_loaded, check_loaded_array, stored
from .distillation.module import PropagationLayer, ResidualBeliefPropagation
from .modules import MaskedModule, PaperModule, PerceptronModule
from .net import SkorchNet
from .strategies.plain import CrossEntropy


@stored("SavedNet", "weights", "history", module_name="module", n_rounds="rounds")
@dataclass(frozen=True)
class SavedNet:
    """A net without its callbacks, its optimizer and its per-batch history."""

    #: The module's `saved_name` and `state_dict`.
    module_name: str
    weights: dict[str, Any]
    #: The number of rounds of belief propagation; 0 if the module has none.
    n_rounds: int
    history: list[dict[str, Any]]

    @classmethod
    def from_net(cls, net: SkorchNet) -> Self:
        """Extract the saved form of `net`."""
        module = net.module_
        has_rounds = isinstance(module, ResidualBeliefPropagation)
        return cls(
            module.saved_name,
            {name: w.cpu().numpy() for name, w in module.state_dict().items()},
            module.propagation.n_rounds if has_rounds else 0,
            [epoch | {"batches": []} for epoch in net.history],
        )

    def validate(self) -> None:
        """Check that the weights are finite; `restore_net` checks their shapes."""
        check_loaded(
            0 <= self.n_rounds <= MAX_ROUNDS,
            f"rounds must be between 0 and {MAX_ROUNDS}; got {self.n_rounds}.",
        )
        for name, weight in self.weights.items():
            check_loaded_array(weight, weight.shape, f"The weight {name}")

    def make_module(
        self, sizes: Sequence[int], teacher: Network | None
    ) -> MaskedModule:
        """Return an untrained module of the saved class and width."""
        generator = torch.Generator()
        if self.module_name == PaperModule.saved_name:
            return PaperModule(sizes, len(self.weights["first.weight"]), generator)
        width = len(self.weights["perceptron.0.weight"])
        if teacher and self.module_name == ResidualBeliefPropagation.saved_name:
            propagation = PropagationLayer(teacher, self.n_rounds)
            return ResidualBeliefPropagation(propagation, width, generator)
        return PerceptronModule(sizes, width, generator)

    def restore_net(self, module: MaskedModule, device: str) -> SkorchNet:
        """Load the weights into `module`, and return a net around it."""
        check_loaded(
            self.module_name == module.saved_name,
            f"module must be {module.saved_name!r}; got {self.module_name!r}.",
        )
        module.load_state_dict({n: torch.tensor(w) for n, w in self.weights.items()})
        net = SkorchNet(module.eval(), CrossEntropy, device=device, verbose=0)
        net.initialize().history = History(self.history)
        return net
