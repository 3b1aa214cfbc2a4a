"""Interventions and posterior sampling, for Bayesian networks and their mixtures."""

from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from sklearn.utils import check_scalar

from .._base import MAX_BATCH_ELEMENTS
from .._data.evidence import ParsedEvidence
from .._data.numbers import parse_number
from .._inference.batched import BatchedNetworks
from .._inference.policy import InferencePolicy
from .._model.errors import IntractableError
from .._model.evidence import Evidence, make_batch_slices
from .._model.graph import find_reachable
from .._model.intervals import compute_credible_bounds
from .._model.messages import format_bytes
from .._model.random import allocate_draws, make_numpy_generator
from .._model.types import MISSING, Floats, Seed
from .network import BaseNetwork, make_no_posterior_error
from .positivity import MAX_UNSUPPORTED_MASS, Extrapolation, make_positivity_error

#: By default, networks are sampled until they have this many parameters in total.
PARAMETER_BUDGET = 150_000
#: Bounds on that default. A high coverage needs more, to fill the tails.
MIN_NETWORKS, MAX_NETWORKS, MIN_DRAWS_PER_TAIL = 200, 2000, 5


class TabularNetwork(BaseNetwork):
    """A Bayesian network, or a mixture of several."""

    __metadata_request__predict: ClassVar = {"do": True, "extrapolate": True}
    __metadata_request__predict_proba: ClassVar = {"do": True, "extrapolate": True}

    memory_limit: int
    time_limit: float
    #: Whether an intervention may depend on parent configurations without rows.
    _allows_extrapolation = False

    @property
    @abstractmethod
    def members_(self) -> tuple[Sequence[Any], Floats]:
        """The mixture's `BayesianNetworkEstimator` components, and their weights.

        :meta private:
        """

    @property
    def policy_(self) -> InferencePolicy:
        """The inference options.

        :meta private:
        """
        return self._make_policy()

    @property
    def _fixed_values(self) -> Mapping[int, Any]:
        """What ``do=`` sets, as the network's `intervene` takes it."""
        return self._interventions

    @abstractmethod
    def _intervene(self, states: Mapping[int, Any]) -> Self:
        """Return a copy in which each variable of `states` is a constant root."""

    @abstractmethod
    def _includes_structure_uncertainty(self) -> bool:
        """Return whether the graph is given, or the members sample its posterior."""

    def predict_proba(
        self,
        evidence: Any,
        *,
        targets: Any = None,
        likelihoods: Any = None,
        do: Any = None,
        extrapolate: bool = False,
    ) -> pd.DataFrame:
        """Compute P(variable | evidence) for every row, after any intervention.

        Parameters
        ----------
        evidence : DataFrame, Dask DataFrame, array-like or dict
            One case in each row; a dict is one row. A value is a label or a number
            (hard evidence), a set or list of the possible ones, a `pandas.Interval`
            that contains the number, or a dict of each state's likelihood (soft
            evidence). A missing value or an absent column is unobserved.
        targets : name or list of names, optional
            The query variables; by default, all.
        likelihoods : DataFrame, optional
            Soft (virtual) evidence, with the index of `evidence` and (variable, state)
            columns. Only ratios matter, an omitted state has 0, and NaN for all of a
            variable's states is no evidence. A single row of `evidence` is broadcast.
        do : dict, optional
            An intervention (do-operator): each variable is set to a label, and the
            edges from its parents are removed. `evidence` is observed afterwards.
        extrapolate : bool, default=False
            Whether over 5% of the probability under `do` may lie in parent
            configurations without training rows (a positivity violation). If not, a
            `ValueError` names them.

        Returns
        -------
        DataFrame
            With the index of `evidence`, and a column for each (variable, state).
            An observed variable is one-hot. Dask evidence gives a lazy Dask DataFrame.
        """
        return BaseNetwork.predict_proba(
            self._apply_intervention(do, extrapolate),
            evidence,
            targets=targets,
            likelihoods=likelihoods,
        )

    def predict(
        self,
        evidence: Any,
        *,
        likelihoods: Any = None,
        do: Any = None,
        extrapolate: bool = False,
    ) -> pd.DataFrame:
        """Impute each row's missing values with the most probable explanation (MPE).

        That is the joint maximum a posteriori (MAP) state of the unobserved discrete
        variables. A continuous variable gets its posterior mean given those states, or
        keeps its observed value.

        Parameters
        ----------
        evidence, likelihoods, do, extrapolate
            As for `predict_proba`.

        Returns
        -------
        DataFrame
            With the index of `evidence`, and a column for each variable: numeric if it
            is continuous or numeric in `evidence`, and otherwise categorical. Context
            columns pass through.
        """
        model = self._apply_intervention(do, extrapolate)
        return BaseNetwork.predict(model, evidence, likelihoods=likelihoods)

    def predict_quantiles(
        self,
        evidence: Any,
        quantiles: Any = (0.05, 0.5, 0.95),
        *,
        targets: Any = None,
        likelihoods: Any = None,
        do: Any = None,
        extrapolate: bool = False,
    ) -> pd.DataFrame:
        """Compute posterior quantiles of continuous variables for every row.

        Parameters
        ----------
        evidence
            As for `predict_proba`, but in memory.
        quantiles : float or list of float, default=(0.05, 0.5, 0.95)
            The levels, strictly between 0 and 1.
        targets : name or list of names, optional
            The query variables; by default, all continuous ones.
        likelihoods, do, extrapolate : optional
            As for `predict_proba`.

        Returns
        -------
        DataFrame
            With the index of `evidence`, and a column for each (variable, quantile).
            All quantiles of an observed value equal it.
        """
        model = self._apply_intervention(do, extrapolate)
        return BaseNetwork.predict_quantiles(
            model, evidence, quantiles, targets=targets, likelihoods=likelihoods
        )

    def query(
        self,
        target: Any,
        evidence: Any = None,
        *,
        do: Any = None,
        extrapolate: bool = False,
    ) -> pd.Series:
        """Compute the posterior of `target` for one case, after any intervention.

        Parameters
        ----------
        target : name or list of names
            A list gives the variables' joint distribution.
        evidence : dict, Series or DataFrame of one row, optional
            For some variables, a label, a set of labels or a dict of likelihoods.
        do, extrapolate : optional
            As for `predict_proba`.

        Returns
        -------
        Series
            The probability of each state, or of each combination of states.
        """
        return BaseNetwork.query(
            self._apply_intervention(do, extrapolate), target, evidence
        )

    def sample(
        self,
        n_samples: int = 1,
        evidence: Any = None,
        *,
        likelihoods: Any = None,
        do: Any = None,
        extrapolate: bool = False,
        random_state: Seed = None,
    ) -> pd.DataFrame:
        """Sample rows from the network, given any evidence and intervention.

        Parameters
        ----------
        n_samples : int, default=1
            The number of samples for each row of the evidence.
        evidence, likelihoods, do, extrapolate : optional
            As for `predict_proba`.
        random_state : int, RandomState or Generator, optional
            By default, the model's `random_state`.

        Returns
        -------
        DataFrame
            With a numeric column for each continuous variable, and a categorical one
            for each other variable. The samples of each evidence row are consecutive
            and repeat its index; for a single row they are numbered from 0.
        """
        return BaseNetwork.sample(
            self._apply_intervention(do, extrapolate),
            n_samples,
            evidence,
            likelihoods=likelihoods,
            random_state=random_state,
        )

    def predict_interval(
        self,
        evidence: Any,
        *,
        targets: Any = None,
        coverage: float = 0.95,
        likelihoods: Any = None,
        do: Any = None,
        extrapolate: bool = False,
        n_networks: int | None = None,
        random_state: Seed = 0,
    ) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Return a credible interval for each probability of `predict_proba`.

        The uncertainty is estimated by querying networks sampled from the posterior.

        Parameters
        ----------
        evidence, targets
            As for `predict_proba`, but in memory.
        coverage : float, default=0.95
            The posterior probability that an interval contains the true value.
        likelihoods, do, extrapolate : optional
            As for `predict_proba`.
        n_networks : int, optional
            The number of sampled networks: by default from 200 for a large network to
            2,000 for a small one. With 200, the Monte Carlo error of a bound is about
            5% of the interval's width; four times as many halve it.
        random_state : int, RandomState or Generator, default=0
            Seeds the sampled networks.

        Returns
        -------
        lower, upper : DataFrame
            Each with the index and columns of `predict_proba`.

        Raises
        ------
        ValueError
            If the graph was learned, or the parameters were given without counts.

        Examples
        --------
        >>> from sknbn import BayesianNetworkEstimator
        >>> from sknbn.datasets import load_titanic
        >>> dag = [("Class", "Survived"), ("Sex", "Survived")]
        >>> model = BayesianNetworkEstimator(dag).fit(load_titanic())
        >>> crew = {"Class": "Crew", "Sex": "Female"}
        >>> bounds = model.predict_interval(crew, targets="Survived")
        >>> [round(bound["Survived", "Yes"].item(), 1) for bound in bounds]
        [0.7, 1.0]
        """
        n_networks = self.resolve_n_networks(coverage, n_networks)
        reader, model = self.reader_, self._apply_intervention(do, extrapolate)
        parsed, variables = (
            reader.read(evidence, likelihoods),
            reader.get_target_indices(targets),
        )
        check_no_context(parsed)
        observed = parsed.observed
        self.check_identified(observed, variables, model._interventions)
        model._check_positivity(observed, variables)
        marginals = model._make_inference().compute_marginals(observed, variables)
        model._raise_if_impossible(observed, is_impossible := np.isnan(marginals[0]))
        network_batches = [
            batch.intervene(model._fixed_values)
            for _, batch in self.sample_network_batches(n_networks, random_state)
        ]
        bounds = np.empty((2, *marginals.shape))
        # Inference is planned per row batch and network batch, so scale them together.
        max_elements = min(
            MAX_BATCH_ELEMENTS * len(network_batches), int(self.memory_limit) // 64
        )
        for rows in make_batch_slices(
            len(observed), max_elements // (len(marginals) * n_networks)
        ):
            batch_evidence = observed.take(rows)
            draws = np.dstack(
                [
                    batch.compute_marginals(batch_evidence, variables)
                    for batch in network_batches
                ]
            )
            bounds[..., rows] = compute_credible_bounds(
                draws, marginals[:, rows], coverage, 0
            )
        if self.on_impossible == "marginal":  # the posterior is undefined
            bounds[..., is_impossible] = np.reshape([0, 1], (2, 1, 1))
        columns = self.schema_.make_state_index(variables)
        lower, upper = (
            pd.DataFrame(bound.T, observed.index, columns) for bound in bounds
        )
        return lower, upper

    def sample_networks(
        self, n_networks: int, *, random_state: Seed = None
    ) -> list[Any]:
        """Sample networks from the posterior, to get the uncertainty of any result.

        Parameters
        ----------
        n_networks : int
            The number of networks.
        random_state : int, RandomState or Generator, optional
            By default, the model's `random_state`.

        Returns
        -------
        list of BayesianNetworkEstimator
            Fitted, in a random order. All have this model's context, which is fixed.

        Raises
        ------
        ValueError
            If the graph was learned, or the parameters were given without counts.

        Examples
        --------
        >>> import numpy as np
        >>> from sknbn import BayesianNetworkEstimator
        >>> from sknbn.datasets import load_titanic
        >>> model = BayesianNetworkEstimator([("Sex", "Survived")]).fit(load_titanic())
        >>> risks = [
        ...     network.predict_proba([{"Sex": "Male"}, {"Sex": "Female"}])["Survived"]
        ...     for network in model.sample_networks(200, random_state=0)
        ... ]
        >>> ratios = [risk.loc[0, "No"] / risk.loc[1, "No"] for risk in risks]
        >>> np.quantile(ratios, [0.025, 0.975]).round(1)
        array([2.6, 3.4])
        """
        check_scalar(n_networks, "n_networks", Integral, min_val=0)
        rng = make_numpy_generator(
            self.random_state if random_state is None else random_state
        )
        models = [
            member.copy_with_network(network, self)
            for member, batch in self.sample_network_batches(n_networks, rng)
            for network in batch
        ]
        return [models[i] for i in rng.permutation(len(models))]

    def check_posterior(self) -> None:
        """Raise `ValueError` if sampled networks would understate the uncertainty.

        :meta private:
        """
        self._check_fitted()
        self._check_options()
        if not self._includes_structure_uncertainty():
            raise ValueError(
                "This model's graph was learned, and ignoring its uncertainty would "
                "make intervals too narrow. Fit AveragedNetworks(), which samples the "
                "graphs too if it has at most one search and no list. If you accept "
                "model.dag_ as certain, pass it back as dag."
            )
        for member in self.members_[0]:
            member.estimate_.check_posterior()

    def resolve_n_networks(self, coverage: float, n_networks: int | None) -> int:
        """Validate the options of an interval, and return the sample size.

        :meta private:
        """
        self.check_posterior()
        if not 0 < check_scalar(coverage, "coverage", Real) < 1:
            raise ValueError(
                f"coverage must lie between 0 and 1, such as 0.95; got {coverage!r}."
            )
        n_for_one_per_tail = round(2 / (1 - coverage))
        if n_networks is None:
            n_within_budget = PARAMETER_BUDGET // self._count_parameters()
            minimum = max(MIN_NETWORKS, MIN_DRAWS_PER_TAIL * n_for_one_per_tail)
            return max(minimum, min(n_within_budget, MAX_NETWORKS))
        check_scalar(n_networks, "n_networks", Integral, min_val=1)
        if n_networks < n_for_one_per_tail - 1:
            raise ValueError(
                f"coverage={coverage} needs at least "
                f"n_networks={n_for_one_per_tail - 1}; got {n_networks}."
            )
        return n_networks

    def sample_network_batches(
        self, n_networks: int, seed: Seed, other_cells: int = 0
    ) -> Iterator[tuple[Any, BatchedNetworks]]:
        """Yield batches of posterior networks, each with its mixture component.

        The batch size allows for `other_cells` more array elements per network.

        :meta private:
        """
        self.check_posterior()
        (members, weights), rng = self.members_, make_numpy_generator(seed)
        if (n_bytes := 8 * n_networks * self._count_parameters()) > self.memory_limit:
            raise IntractableError(
                f"The parameters of {n_networks:,} networks need "
                f"{format_bytes(n_bytes)}, but memory_limit is "
                f"{format_bytes(self.memory_limit)}. Raise it, or lower n_networks."
            )
        n_cached = len(members) + n_bytes // (8 * MAX_BATCH_ELEMENTS)
        n_draws = allocate_draws(weights, n_networks, rng)
        for member, n in zip(members, n_draws, strict=True):
            batch_size = max(
                MAX_BATCH_ELEMENTS // (member.estimate_.network.n_cells + other_cells),
                1,
            )
            batch_sizes = [
                min(batch_size, n - start) for start in range(0, n, batch_size)
            ]
            for batch in member.sample_posterior(
                self.policy_, n_cached, batch_sizes, rng
            ):
                yield member, batch

    def check_identified(
        self, evidence: Evidence, targets: Sequence[int], treatments: Collection[int]
    ) -> None:
        """Raise `ValueError` if a query involves an unidentifiable latent variable.

        Identifiability needs three conditionally independent children (Kruskal, 1977).
        With fewer the likelihood has a ridge, and the sampler stays near one point.

        :meta private:
        """
        names, is_observed = self.schema_.names, (evidence.codes != MISSING).any(1)
        queried = {
            *targets,
            *evidence.likelihoods,
            *np.flatnonzero(is_observed).tolist(),
        }
        for member in self.members_[0]:
            dag, parents = member.dag_, member.estimate_.network.graph.parents
            ancestors = find_reachable(treatments, parents.__getitem__)
            involved = {names[v] for v in queried | ancestors}
            for name in filter(involved.__contains__, member.hidden_):
                children = set(dag[name]).difference(member.hidden_)
                if sum(children.isdisjoint(dag.pred[child]) for child in children) < 3:
                    raise ValueError(
                        f"{name!r} was never observed, and has fewer than three "
                        "conditionally independent children, so its parameters are not "
                        "identifiable and an interval would be too narrow. Omit it "
                        "from targets and evidence, and use effect_interval for "
                        "effects that it may confound."
                    )

    def _count_parameters(self) -> int:
        """Return the weighted mean number of parameters of a member."""
        members, weights = self.members_
        return round(np.dot(weights, [m.estimate_.network.n_cells for m in members]))

    def _apply_intervention(self, do: Any, extrapolate: bool) -> Self:
        """Return a copy with the mutilated network, or `self` if `do` is empty."""
        if do is None or not (labels := dict(do)):
            return self
        self._check_fitted()
        if not self.dag_is_given_:
            raise ValueError(
                "do= needs a causal graph, and the edges of a learned one need not be "
                "causal. If you accept model.dag_ as causal, pass it back as dag."
            )
        schema = self.schema_
        states = {
            schema.get_index(name): schema.encode_parameter(
                name, label, f"do[{name!r}]"
            )
            for name, label in labels.items()
        }
        numbers = {
            v: parse_number(labels[schema.names[v]], schema.continuous[v].origin)
            for v in states.keys() & schema.continuous.keys()
        }
        model = self._copy_with(
            _interventions=states,
            _intervention_values={v: x for v, x in numbers.items() if not np.isnan(x)},
            _allows_extrapolation=extrapolate,
        )
        return model._intervene(model._fixed_values)

    def _make_policy(self, **options: Any) -> InferencePolicy:
        return InferencePolicy(
            device=torch.device(self.device),
            memory_limit=int(self.memory_limit),
            time_limit=self.time_limit,
            **options,
        )

    def _check_options(self) -> None:
        super()._check_options()
        for name in "memory_limit", "time_limit":
            limit = getattr(self, name)
            if not (isinstance(limit, int | float) and limit > 0):  # the fast path
                check_scalar(limit, name, Real, min_val=0, include_boundaries="neither")

    def _check_positivity(self, evidence: Evidence, targets: Sequence[int]) -> None:
        if not self._interventions or self._allows_extrapolation:
            return
        extrapolation = Extrapolation(self, self._interventions, evidence, targets)
        if (is_violated := extrapolation.unsupported_mass > MAX_UNSUPPORTED_MASS).any():
            row = int(extrapolation.unsupported_mass.argmax())
            rows = f" in the rows with index {evidence.format_rows(is_violated)}"
            location = rows if len(evidence) > 1 else ""
            raise make_positivity_error(
                extrapolation.unsupported_mass[row],
                extrapolation.list_strata(row),
                location,
            )


def get_bayesian_network(model: Any) -> TabularNetwork | None:
    """Return the model itself, or its teacher, if that is a Bayesian network."""
    network = getattr(model, "teacher_", model)
    return network if isinstance(network, TabularNetwork) else None


def check_has_posterior(model: BaseNetwork) -> TabularNetwork:
    """Return `model`, or raise `ValueError` if it has no parameter posterior."""
    if not isinstance(model, TabularNetwork):
        raise make_no_posterior_error(model)
    return model


def check_no_context(parsed: ParsedEvidence) -> None:
    """Raise `ValueError` for informative context, whose uncertainty is unknown."""
    likelihoods = parsed.context_only.likelihoods if parsed.context_only else {}
    if any(np.ptp(array, axis=0).any() for array in likelihoods.values()):
        raise ValueError(
            "Posterior samples would ignore the uncertainty of the context columns. "
            "Omit them from the evidence, or refit on bootstrap samples of the rows."
        )
