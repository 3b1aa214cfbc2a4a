"""Causal effects from a model's observational distribution."""

from typing import Any

import numpy as np
import pandas as pd

from .._estimators.positivity import MAX_UNSUPPORTED_MASS
from .._estimators.tabular import TabularNetwork, check_has_posterior
from .._estimators.unwrap import unwrap_model
from .._learning.hybrid import HybridEstimate
from .._model.intervals import compute_credible_bounds
from .._model.types import Floats, Label, Name, Seed
from ._estimand import Estimand
from ._positivity import check_data_support, check_strict_positivity


def causal_effect(
    model: Any,
    treatment: Name,
    outcome: Name,
    dag: Any = None,
    hidden: Any = (),
    *,
    extrapolate: bool = False,
) -> pd.DataFrame:
    """Return P(outcome | do(treatment)), by back-door or front-door adjustment.

    The causal graph determines the adjustment formula, and the model supplies its
    probabilities. Back-door adjustment is used if it applies.

    Parameters
    ----------
    model : estimator
        Fitted, exact or neural.
    treatment, outcome : name
        Two of the model's variables.
    dag : edge list, networkx.DiGraph or pgmpy DAG, optional
        The causal graph; by default the model's, unless that was learned. A node
        that is not a variable of the model is latent.
    hidden : name or collection of names, optional
        Latent (unobserved) variables, which are never adjusted for. A variable that is
        missing in every training row is always latent.
    extrapolate : bool, default=False
        Whether to allow a positivity (overlap) violation: over 5% of the weight of a
        result on strata without training rows.

    Returns
    -------
    DataFrame
        A row for each state of the treatment, and a column for each state of the
        outcome. Its ``attrs`` hold the "method" ("back door", "front door" or
        "no path") and the "variables" that it summed over.

    Raises
    ------
    ValueError
        If neither adjustment identifies the effect; if positivity fails; if the model's
        graph excludes the confounding; or if the formula has more than 2**20 terms.

    See Also
    --------
    effect_interval : The differences between its rows, with credible intervals.

    Examples
    --------
    Simpson's paradox: white defendants were sentenced to death more often, 0.119
    against 0.102, until the victim is adjusted for.

    >>> from sknbn import BayesianNetworkEstimator
    >>> from sknbn.causal import causal_effect
    >>> from sknbn.datasets import load_death_penalty
    >>> dag = [("Victim", "Defendant"), ("Victim", "Death"), ("Defendant", "Death")]
    >>> model = BayesianNetworkEstimator(dag, prior="mle").fit(load_death_penalty())
    >>> causal_effect(model, "Defendant", "Death").round(3)
    Death         No    Yes
    Defendant
    White      0.917  0.083
    Black      0.865  0.135
    """
    model = unwrap_model(model).model
    effect, estimands = _estimate_effect(
        model, treatment, outcome, dag, hidden, extrapolate
    )
    estimand = next(iter(estimands.values()))
    index, columns = (model.schema_.make_product_index([v]) for v in estimand.axes[-2:])
    table = pd.DataFrame(effect, index, columns)
    table.attrs = {"method": estimand.method, "variables": estimand.variables}
    return table


def effect_interval(
    model: Any,
    treatment: Name,
    outcome: Name,
    dag: Any = None,
    hidden: Any = (),
    *,
    baseline: Label = None,
    coverage: float = 0.95,
    extrapolate: bool = False,
    n_networks: int | None = None,
    random_state: Seed = 0,
) -> pd.DataFrame:
    """Return each treatment's risk difference from a baseline, with credible bounds.

    This is the average treatment effect (ATE) on each state of the outcome. The formula
    of `causal_effect` is evaluated on networks drawn from the posterior. The interval
    covers the model's uncertainty, but not uncertainty about the causal graph.

    Parameters
    ----------
    model : estimator
        A fitted `BayesianNetworkEstimator` with a given graph, or `AveragedNetworks`.
    treatment, outcome, dag, hidden
        As for `causal_effect`.
    baseline : label, optional
        The state of the treatment to compare with; by default, its first.
    coverage : float, default=0.95
        The posterior probability that an interval contains the true difference.
    extrapolate : bool, default=False
        As for `causal_effect`.
    n_networks : int, optional
        The number of posterior draws; by default, four times `predict_interval`'s.
    random_state : int, RandomState or Generator, default=0
        Seeds the draws.

    Returns
    -------
    DataFrame
        A row for each state of the treatment and of the outcome, and the columns
        "effect", "lower" and "upper". The baseline's rows are zero. Its ``attrs`` are
        those of `causal_effect`, and the "baseline".

    Examples
    --------
    With 326 cases, the interval includes zero:

    >>> from sknbn import BayesianNetworkEstimator
    >>> from sknbn.causal import effect_interval
    >>> from sknbn.datasets import load_death_penalty
    >>> dag = [("Victim", "Defendant"), ("Victim", "Death"), ("Defendant", "Death")]
    >>> model = BayesianNetworkEstimator(dag).fit(load_death_penalty())
    >>> row = effect_interval(model, "Defendant", "Death").loc["Black", "Yes"]
    >>> float(row["effect"].round(2)), bool(row["lower"] < 0 < row["upper"])
    (0.04, True)
    """
    model = check_has_posterior(unwrap_model(model).model)
    n_networks = model.resolve_n_networks(coverage, n_networks) * (
        1 if n_networks else 4
    )
    effect, estimands = _estimate_effect(
        model, treatment, outcome, dag, hidden, extrapolate
    )
    schema, first_estimand = model.schema_, next(iter(estimands.values()))
    baseline_index = 0
    if baseline is not None:
        baseline_index = schema.encode_parameter(treatment, baseline, "baseline")
    n_terms, batches = max(np.prod(e.shape) for e in estimands.values()), []
    for member, ensemble in model.sample_network_batches(
        n_networks, random_state, int(n_terms)
    ):
        estimand = estimands.get(id(member), first_estimand)
        joint = ensemble.compute_joint(estimand.axes).reshape(-1, *estimand.shape)
        batches.append(estimand.compute_effect(joint))
    draws = np.moveaxis(np.concatenate(batches), 0, -1)
    effect, draws = (risks - risks[baseline_index] for risks in (effect, draws))
    lower, upper = compute_credible_bounds(draws, effect, coverage, -1)
    table = pd.DataFrame(
        {"effect": effect.ravel(), "lower": lower.ravel(), "upper": upper.ravel()},
        schema.make_product_index(first_estimand.axes[-2:]),
    )
    table.attrs = {
        "method": first_estimand.method,
        "variables": first_estimand.variables,
        "baseline": schema.states[treatment][baseline_index],
    }
    return table


def _estimate_effect(
    model: Any, treatment: Name, outcome: Name, dag: Any, hidden: Any, extrapolate: bool
) -> tuple[Floats, dict[int, Estimand]]:
    """Return P(outcome | do(treatment)), and the estimands keyed by `id(member)`.

    In an average over given graphs, each graph is causal and has a separate estimand.
    """
    model.reader_.check_not_context([treatment, outcome])
    if isinstance(getattr(model, "estimate_", None), HybridEstimate):
        raise ValueError(
            "This adjusts over bins, which would leave some confounding in a network "
            "with regression nodes. Use model.query(outcome, do={treatment: value}), "
            "or predict with do=."
        )
    is_tabular = isinstance(model, TabularNetwork)
    per_member = is_tabular and dag is None and model.dag_is_given_
    members, weights = model.members_ if per_member else ([model], [1.0])
    effects, estimands = [], {}
    for member, weight in zip(members, weights, strict=True):
        estimand = Estimand.from_model(member, treatment, outcome, dag, hidden)
        joint = member.query([*estimand.variables, treatment, outcome]).to_numpy()
        joint = joint.reshape(estimand.shape)
        if estimand.method != "no path":
            check_strict_positivity(model.schema_, estimand, joint)
            if not extrapolate and weight > MAX_UNSUPPORTED_MASS / len(members):
                check_data_support(member, estimand, joint, dag is None)
        estimands[id(member)] = estimand
        effects.append(weight * estimand.compute_effect(joint))
    return np.sum(effects, axis=0), estimands
