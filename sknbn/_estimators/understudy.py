"""The neural estimator: parameter validation, and dispatch to a strategy's core."""

import copy
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import networkx as nx
import pandas as pd
import torch
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.utils import check_scalar
from sklearn.utils.validation import check_is_fitted
from skorch.callbacks import Callback

from .._data.tables import EncodedTable
from .._ensemble.fitting import fit_ensemble
from .._ensemble.inference import EnsembleInference
from .._ensemble.marginals import TeacherMarginals
from .._ensemble.module import FoldEnsemble
from .._ensemble.weights import EXPERTS, EnsembleWeights
from .._inference.base import Inference
from .._inference.policy import AdaptiveInference, select_inference
from .._model.messages import check_option, format_items
from .._model.random import make_numpy_generator
from .._model.serialization import State, check_loaded, declare_fields, stored
from .._model.types import Name, Seed
from .._neural.distillation.evaluation import measure_errors
from .._neural.distillation.support import SupportConstrainedInference
from .._neural.distillation.training import distill_network
from .._neural.inference import MaskedNetworkInference
from .._neural.result import ApproximationError, TrainingResult
from .._neural.saving import SavedNet
from .._neural.trainer import Trainer
from .._neural.training import fit_masked_network
from ..structure import ScoreSearch
from .bayesian_network import BayesianNetworkEstimator
from .network import BaseNetwork
from .teacher import FittedTeacher, check_teacher, make_exact_inference, reencode_table

TEACHER_STRATEGIES = "auto", "blend", "distill"
STRATEGIES = *TEACHER_STRATEGIES, "plain", "reg", "cor"

#: Appendix A.4 of the paper.
PAPER_PARAMS: dict[str, Any] = {
    "architecture": "paper",
    "hidden_size": 50,
    "max_epochs": 500,
    "batch_size": 16,
    "learning_rate": 1e-3,
    "schedule": False,
    "target_share": 0.5,
    "validation_fraction": 0.0,
    "alpha": 10.0,
    "refine": False,
}


@stored("NeuralBNUnderstudy")
class NeuralBNUnderstudy(BaseNetwork):
    """A masked neural network that corrects or approximates a Bayesian network.

    By default it fits a Bayesian network (the teacher) and a torch module to the same
    rows, and stacks them with cross-validated weights. It can also be distilled from a
    network that is too dense for exact inference, or be trained as in the paper.

    Parameters
    ----------
    dag : edge list, networkx.DiGraph, pgmpy DAG or search, optional
        The graph. A column that it does not name is a node without edges.
    strategy : {"auto", "blend", "distill", "plain", "reg", "cor"}, default="auto"
        How the module is trained.

        - "blend", which "auto" selects: a stacked ensemble of the module and
          `teacher`, whose graph is learned if none is given.
        - "distill": fit `teacher`, and train on its posteriors.
        - "plain": predict randomly masked values of each row from the others.
        - "reg": "plain", with a penalty for violating the graph's conditional
          independences.
        - "cor": "plain", with evidence that is d-separated from a target resampled.
    target : name, optional
        The variable that a blend mainly predicts. It gets boosted trees as a further
        expert, and is passed to the default search. `NetworkClassifier` sets this.
    alpha : float, default=10
        The weight of the penalty under "reg".
    teacher : BayesianNetworkEstimator, optional
        Cloned and fitted under "blend" and "distill"; by default, with its defaults.
        Wrap a fitted one in `sklearn.frozen.FrozenEstimator` to keep its CPTs. Where
        exact EM would be slow it uses stochastic EM, without a warning and even with
        ``inference="exact"``; `teacher_` then gives no credible intervals.
    refine : bool, default=True
        If True, "distill" answers by exact inference where that takes up to about a
        second a row, and otherwise by a particle filter that runs until no probability
        is likely to be off by 0.1. If False, it uses only the module, which is far
        faster and may be inaccurate with no warning. It may be set after `fit`, and
        also applies to a blend whose weights are all on the teacher, unless a variable
        is continuous. Any other blend uses loopy belief propagation, with no warning,
        where exact inference in its teacher is slow.
    max_particles : int, optional
        The particle filter's limit for a row, past which it gives a
        `ConvergenceWarning`. The default takes a second or two.
    measurements : list of names, optional
        Numeric columns to treat as continuous and bin, however few values they have.
        Any undeclared numeric column with over 20 distinct values is continuous
        already. A blend also uses the unbinned values.
    context : dict, optional
        Columns that are evidence but not variables, such as text or images, each with
        the scikit-learn transformer that extracts its features. Values may be missing.
        Grid searches reach a transformer as ``context__<column>``.
    architecture : {"auto", "perceptron", "paper"}, default="auto"
        Two ReLU layers, or the paper's two tanh layers. "auto" is the former, which
        under "distill" corrects loopy belief propagation on the teacher's graph.
        A blend has its own module, and rejects "paper".
    hidden_size : int, optional
        The width of the hidden layers. Its default, like those of the next four
        parameters, depends on the size of the problem.
    max_steps : int, optional
        The maximum number of optimizer steps.
    max_epochs : int, optional
        The maximum number of passes over the rows. "distill" samples its rows, and
        divides its steps into this many epochs.
    batch_size : int, optional
        The number of rows in a step; in a blend, for each of up to five folds.
    learning_rate : float, optional
        Adam's peak learning rate.
    schedule : bool, default=True
        Whether the learning rate warms up, and decays to zero at the end. An
        `LRScheduler` among the callbacks replaces this schedule.
    target_share : float, optional
        Each variable's probability of being masked as a target in training. By default
        it is sampled for each row, which covers every amount of evidence.
    validation_fraction : float, default=0.1
        The fraction of rows held out for early stopping; they rejoin the others for
        the final steps. Zero disables it. "blend" and "distill" ignore it.
    callbacks : list of skorch callbacks, optional
        Passed to the net.
    handle_unknown : {"error", "ignore"}, default="error"
        Whether an unknown label in the evidence raises, or counts as unobserved.
    on_impossible : {"error", "nan", "marginal"}, default="error"
        The result for evidence that has probability zero under the teacher: an error,
        NaN, or the marginals without evidence.
    device : str or torch.device, default="cpu"
        The device for training and inference. Setting it moves no fitted module: it
        takes effect at the next `fit`, or when the model is saved and loaded.
    random_state : int, RandomState or Generator, optional
        Seeds training, and `sample`.
    verbose : bool, default=False
        Whether training shows a progress bar.

    Attributes
    ----------
    states_ : dict
        Each variable's labels, in the teacher's variable order if there is a teacher.
    dag_ : networkx.DiGraph
        The graph. Under "plain" without a `dag`, it has no edges.
    search_ : estimator
        The fitted search, if the graph was learned.
    strategy_ : str
        The strategy that was used.
    net_ : skorch.NeuralNet
        The trained net, with its `module_` and `history`.
    teacher_ : BayesianNetworkEstimator or None
        The fitted teacher, under "blend" and "distill". If held-out rows reject a given
        graph, a blend's teacher has additional edges, unless it is frozen, has a
        noisy-MAX, or has pseudocounts or a network as its prior.

    See Also
    --------
    BayesianNetworkEstimator : The same interface, with exact answers.

    References
    ----------
    Rabaey, De Boom and Demeester (2022), "Neural Bayesian Network Understudy".

    Examples
    --------
    >>> from sknbn import NeuralBNUnderstudy
    >>> from sknbn.datasets import load_asia
    >>> truth = load_asia()
    >>> X = truth.sample(10_000, random_state=0)
    >>> model = NeuralBNUnderstudy(random_state=0).fit(X, dag=truth.dag_)
    >>> model.query("bronc", {"smoke": "yes"}).round(1).to_dict()
    {'yes': 0.6, 'no': 0.4}

    With the true graph, it equals its teacher. It also corrects for a missing edge:

    >>> model.worst_gap_
    0.0
    >>> model.fit(X, dag=truth.dag_.edges - {("smoke", "bronc")}).query(
    ...     "bronc", {"smoke": "yes"}
    ... ).round(1).to_dict()
    {'yes': 0.6, 'no': 0.4}
    """

    _saved_attributes: ClassVar = declare_fields(
        "strategy_",
        "teacher_",
        "net_",
        "orders_",
        "seed_",
        errors_="gaps_",
        ensemble_weights_="pool_",
    )

    def __init__(
        self,
        dag: Any = None,
        *,
        strategy: str = "auto",
        target: Name = None,
        alpha: float = 10.0,
        teacher: BayesianNetworkEstimator | None = None,
        refine: bool = True,
        max_particles: int | None = None,
        measurements: Any = None,
        context: Mapping[Name, Any] | None = None,
        architecture: str = "auto",
        hidden_size: int | None = None,
        max_steps: int | None = None,
        max_epochs: int | None = None,
        batch_size: int | None = None,
        learning_rate: float | None = None,
        schedule: bool = True,
        target_share: float | None = None,
        validation_fraction: float = 0.1,
        callbacks: Any = None,
        handle_unknown: str = "error",
        on_impossible: str = "error",
        device: str | torch.device = "cpu",
        random_state: Seed = None,
        verbose: bool = False,
    ) -> None:
        self.dag = dag
        self.strategy = strategy
        self.target = target
        self.alpha = alpha
        self.teacher = teacher
        self.refine = refine
        self.max_particles = max_particles
        self.measurements = measurements
        self.context = context
        self.architecture = architecture
        self.hidden_size = hidden_size
        self.max_steps = max_steps
        self.max_epochs = max_epochs
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.schedule = schedule
        self.target_share = target_share
        self.validation_fraction = validation_fraction
        self.callbacks = callbacks
        self.handle_unknown = handle_unknown
        self.on_impossible = on_impossible
        self.device = device
        self.random_state = random_state
        self.verbose = verbose

    @property
    def teacher_gap_(self) -> float:
        """The mean absolute error against the teacher, on typical queries.

        It applies to the method that `refine` selects, and is NaN without a teacher. If
        exact inference is too slow, the reference is a long run of the particle filter.
        Under "blend" it is the size of the correction, and each access computes it.
        """
        return self._compute_error().mean

    @property
    def worst_gap_(self) -> float:
        """The largest error in any probability, measured as `teacher_gap_` is.

        The queries include difficult ones, with rare states or all leaves observed.
        They are a sample, so this is not an upper bound.
        """
        return self._compute_error().maximum

    @property
    def trust_(self) -> pd.DataFrame:
        """Under "blend", the ensemble weight of each expert for each variable.

        These are the weights with half of the variables observed. The teacher alone is
        1, 0 and 0, and a sum below 1 corrects overconfidence. A `target` adds a column
        for its boosted trees, if they improve the held-out predictions.
        """
        if (weights := self.ensemble_weights_) is None:
            raise AttributeError(
                f"trust_ requires strategy='blend'; got {self.strategy_!r}."
            )
        frame = pd.DataFrame(weights.weights.mean(2), self.schema_.names, EXPERTS)
        if target := weights.target:
            frame["trees"] = 0.0
            frame.iloc[target.trees.target] = target.weights.mean(1)
        return frame

    @classmethod
    def from_paper(cls, strategy: str = "plain", **params: Any) -> Self:
        """Return an unfitted understudy with the settings of the paper.

        These are for reproducing it: the defaults are faster and more accurate.

        Parameters
        ----------
        strategy : {"plain", "reg", "cor"}, default="plain"
            The paper's NN, NN+REG or NN+COR.
        **params
            Other parameters, or other values for the paper's.

        Returns
        -------
        NeuralBNUnderstudy

        Examples
        --------
        >>> from sknbn import NeuralBNUnderstudy
        >>> NeuralBNUnderstudy.from_paper("reg", random_state=0).hidden_size
        50
        """
        return cls(strategy=strategy, **PAPER_PARAMS | params)

    def distill(self, network: BayesianNetworkEstimator) -> Self:
        """Train on a fitted network's posteriors, with no data.

        Parameters
        ----------
        network : BayesianNetworkEstimator
            The teacher. It may be too dense for exact inference.

        Returns
        -------
        self

        Examples
        --------
        >>> from sknbn import NeuralBNUnderstudy
        >>> from sknbn.datasets import load_asia
        >>> model = NeuralBNUnderstudy(random_state=0).distill(load_asia())
        >>> model.query("lung", {"smoke": "yes", "xray": "yes"}).round(1).to_dict()
        {'yes': 0.6, 'no': 0.4}
        """
        self._check_options()
        if self.context:
            raise ValueError(
                f"distill has no rows to learn context={list(self.context)} from. Call "
                "fit with teacher=FrozenEstimator(network) to keep the network's CPTs."
            )
        with self._rollback_on_error():
            teacher = self._adopt_fitted(check_teacher(network, allow_context=True))
            self._distill_teacher(teacher, self._make_trainer())
        return self

    def _fit(self, table: EncodedTable, dag: Any) -> None:
        trainer, dag = self._make_trainer(), self._select_dag(dag)
        if self.strategy in ("auto", "blend") and self.architecture == "paper":
            raise ValueError(
                "A blend has its own module, so architecture='paper' needs another "
                "strategy: 'plain', 'reg', 'cor' or 'distill'."
            )
        graph = self._resolve_graph(dag, table)
        if self.strategy not in TEACHER_STRATEGIES:
            given = None if dag is None else graph
            result = fit_masked_network(table, self.strategy, given, trainer)
            self._store_result(self.strategy, result)
        elif self.strategy == "distill":
            self._distill_teacher(self._fit_teacher(table), trainer)
        else:
            self._blend_teacher(self._fit_teacher(table), table, dag, trainer)

    def _distill_teacher(
        self, teacher: BayesianNetworkEstimator, trainer: Trainer
    ) -> None:
        exact = make_exact_inference(teacher, trainer.device)
        result = distill_network(exact, trainer, self.max_particles)
        self._store_result("distill", result, teacher)

    def _blend_teacher(
        self,
        teacher: BayesianNetworkEstimator,
        table: EncodedTable,
        dag: Any,
        trainer: Trainer,
    ) -> None:
        is_frozen = isinstance(self.teacher, FrozenEstimator)
        result = fit_ensemble(
            reencode_table(table, self.reader_),
            self.schema_.continuous,
            None if self.target is None else self.schema_.get_index(self.target),
            FittedTeacher(teacher, dag, is_frozen, self.dag_is_given_, trainer.device),
            trainer,
        )
        teacher = result.teacher.estimator
        self._store_result("blend", result.training, teacher, result.weights)

    def _store_result(
        self,
        strategy: str,
        result: TrainingResult,
        teacher: BayesianNetworkEstimator | None = None,
        weights: EnsembleWeights | None = None,
    ) -> None:
        self.strategy_, self.teacher_ = strategy, teacher
        self.net_, self.orders_, self.seed_ = result.net, result.orders, result.seed
        self.errors_, self.ensemble_weights_ = result.errors, weights
        self._errors_max_particles = self.max_particles

    def _select_dag(self, dag: Any) -> Any:
        """Return `dag`, or else the teacher's graph, or else a default search."""
        if dag is None and isinstance(self.teacher, FrozenEstimator):
            return check_teacher(self.teacher.estimator).dag_
        has_teacher = self.teacher is not None or self.strategy in TEACHER_STRATEGIES
        if dag is None and has_teacher:
            teacher = self._make_teacher()
            default = ScoreSearch(target=self.target, verbose=self.verbose)
            prior_dag = getattr(teacher.prior, "dag_", default)
            dag = prior_dag if teacher.dag is None else teacher.dag
        if (
            isinstance(dag, ScoreSearch)
            and dag.max_factor_size == ScoreSearch().max_factor_size
        ):
            # An understudy needs no exact inference, so the default becomes "soft".
            return clone(dag).set_params(max_factor_size="soft")
        return dag

    def _make_teacher(self) -> BayesianNetworkEstimator:
        """Return an unfitted teacher."""
        if self.teacher is None:
            teacher = BayesianNetworkEstimator(device=self.device, verbose=self.verbose)
        else:
            teacher = clone(check_teacher(self.teacher))
        if teacher.random_state is None:
            teacher.set_params(random_state=self.random_state)
        return teacher

    def _fit_teacher(self, table: EncodedTable) -> BayesianNetworkEstimator:
        """Return a teacher on `dag_`, and adopt its variable order and states."""
        if not isinstance(self.teacher, FrozenEstimator):
            teacher = self._make_teacher().fit_encoded(
                table, self.dag_, dag_is_given=self.dag_is_given_
            )
            self._set_schema(teacher.schema_)
            self.dag_ = teacher.dag_.copy()
            return teacher
        frozen = check_teacher(self.teacher.estimator)
        if not nx.utils.graphs_equal(self.dag_, frozen.dag_):
            raise ValueError(
                "A frozen teacher fixes the variables and the graph, so dag must be "
                "None, and the columns of X other than context must be "
                f"{format_items(frozen.states_)}; got {format_items(self.states_)}."
            )
        return self._adopt_fitted(frozen)

    def _adopt_fitted(
        self, network: BayesianNetworkEstimator
    ) -> BayesianNetworkEstimator:
        """Return a copy of `network`, and adopt its variables, graph and context."""
        check_is_fitted(network)
        teacher = copy.deepcopy(network)
        self._set_schema(teacher.schema_)
        self._resolve_graph(teacher.dag_)
        self.dag_is_given_ = teacher.dag_is_given_
        self.columns_, self.context_model_ = teacher.columns_, teacher.context_model_
        return teacher

    def _make_trainer(self) -> Trainer:
        """Validate the learning parameters, once `schema_` is set."""
        check_option("strategy", self.strategy, STRATEGIES)
        check_option("architecture", self.architecture, ("auto", "perceptron", "paper"))
        if self.target is not None:
            check_option("target", self.target, self.schema_.names)
        positive = {"min_val": 0, "include_boundaries": "neither"}
        fraction = {"min_val": 0, "max_val": 1, "include_boundaries": "left"}
        optional = {
            "hidden_size": (Integral, positive),
            "max_steps": (Integral, positive),
            "max_epochs": (Integral, positive),
            "batch_size": (Integral, positive),
            "learning_rate": (Real, positive),
            "target_share": (Real, fraction | positive),
        }
        for name, (expected_type, bounds) in optional.items():
            if (value := getattr(self, name)) is not None:
                check_scalar(value, name, expected_type, **bounds)
        callbacks = self.callbacks or ()
        return Trainer(
            **{name: getattr(self, name) for name in optional},
            architecture=self.architecture,
            schedule=bool(self.schedule),
            validation_fraction=check_scalar(
                self.validation_fraction, "validation_fraction", Real, **fraction
            ),
            alpha=check_scalar(self.alpha, "alpha", Real, min_val=0),
            callbacks=[callbacks] if isinstance(callbacks, Callback) else callbacks,
            device=torch.device(self.device),
            verbose=bool(self.verbose),
            rng=make_numpy_generator(self.random_state),
        )

    def _check_options(self) -> None:
        super()._check_options()
        check_option("refine", self.refine, (True, False))
        if self.max_particles is not None:
            check_scalar(self.max_particles, "max_particles", Integral, min_val=1)

    def _make_inference(self) -> Inference:
        if self.teacher_ is None:
            return MaskedNetworkInference(self.net_.module_, self.orders_)
        teacher = self._make_teacher_inference(self.teacher_)
        if self._uses_teacher_only():
            return teacher
        student = self._make_student_inference(teacher)
        return SupportConstrainedInference(student, teacher)

    def _make_teacher_inference(
        self, teacher: BayesianNetworkEstimator
    ) -> AdaptiveInference:
        exact = make_exact_inference(
            teacher, self.net_.module_.states.state_variables.device
        )
        return select_inference(exact, self.seed_, self.max_particles)

    def _make_student_inference(self, teacher: AdaptiveInference) -> Inference:
        module, memory_limit = self.net_.module_, teacher.exact.memory_limit
        if self.ensemble_weights_ is None:
            return MaskedNetworkInference(module, self.orders_, memory_limit)
        return EnsembleInference(
            self.orders_,
            memory_limit,
            module=module,
            continuous=self.schema_.continuous,
            teacher=TeacherMarginals(teacher.exact),
            weights=self.ensemble_weights_,
        )

    def _uses_teacher_only(self) -> bool:
        """Return whether queries bypass the module."""
        weights = self.ensemble_weights_
        return self.refine and (weights is None or weights.is_network_only)

    def _compute_error(self) -> ApproximationError:
        if self.teacher_ is None:
            return ApproximationError()
        teacher = self._make_teacher_inference(self.teacher_)
        if self._uses_teacher_only() and teacher.is_exact:
            return ApproximationError(0.0, 0.0)
        errors = self._get_current_errors() or measure_errors(
            self._make_student_inference(teacher),
            teacher,
            make_numpy_generator(self.seed_),
        )
        return errors["refined" if self._uses_teacher_only() else "bare"]

    def _get_current_errors(self) -> Mapping[str, ApproximationError]:
        """Return `errors_`, or nothing if they are for another `max_particles`."""
        return self.errors_ if self.max_particles == self._errors_max_particles else {}

    def __sknbn_state__(self) -> State:
        state = super().__sknbn_state__()
        del state["params"]["callbacks"]  # they are code, and only affect training
        if state["fitted"]:
            state["fitted"]["net_"] = SavedNet.from_net(self.net_)
            state["fitted"]["gaps_"] = self._get_current_errors()
        return state

    def _finish_loading(self) -> None:
        super()._finish_loading()
        self._errors_max_particles = self.max_particles
        saved, teacher, weights = self.net_, self.teacher_, self.ensemble_weights_
        sizes, continuous = self.schema_.sizes, list(self.schema_.continuous)
        check_loaded(
            not teacher or [*teacher.states_.items()] == [*self.states_.items()],
            "teacher_.states_ must equal states_, in the same order.",
        )
        check_loaded(
            {tuple(sorted(order)) for order in self.orders_} == {(*range(len(sizes)),)},
            f"orders_ must permute {len(sizes)} indices; got {self.orders_}.",
        )
        check_loaded(
            isinstance(self.seed_, int) and self.seed_ >= 0,
            f"seed_ must be a non-negative int; got {self.seed_!r}.",
        )
        check_loaded(
            {name: type(error) for name, error in self.errors_.items()}
            in ({}, dict.fromkeys(["bare", "refined"], ApproximationError)),
            f"gaps_ must be empty, or have 'bare' and 'refined'; got {self.errors_}.",
        )
        check_loaded(
            (self.strategy_ == "blend") == bool(weights) and (teacher or not weights),
            "pool_ requires teacher_, and must be set exactly if strategy_ is 'blend'; "
            f"got strategy_={self.strategy_!r}.",
        )
        if weights is None:
            module = saved.make_module(sizes, teacher.network_ if teacher else None)
        else:
            weights.check_shapes(sizes, len(continuous))
            module = FoldEnsemble.from_saved(saved, sizes, continuous)
        self.net_ = saved.restore_net(module, str(self.device))
