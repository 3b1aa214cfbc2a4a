"""
Tune a pipeline with a custom scorer
====================================

How strong should the prior be? With a known network, each choice can be scored by its
error against the true posteriors. With real data there is only the held-out score. This
example computes both in one grid search, to see whether they agree.
"""

# %%
# A pipeline
# ----------
# The data mark missing values with "?", so a first step converts them to NaN. The graph
# goes in the constructor, because cross-validation may split a fit parameter by fold.
import matplotlib.pyplot as plt
import numpy as np
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer

from sknbn import BayesianNetworkEstimator
from sknbn.datasets import load_asia
from sknbn.metrics import make_masked_scorer, mean_absolute_error, sample_queries

truth = load_asia()
X = truth.sample(500, random_state=0).astype(str)
X = X.mask(np.random.default_rng(0).random(X.shape) < 0.1, "?")


def mark_missing(table):
    return table.mask(table == "?")


pipeline = Pipeline(
    [
        ("missing", FunctionTransformer(mark_missing)),
        ("network", BayesianNetworkEstimator(truth.dag_)),
    ]
)

# %%
# A scorer
# --------
# A scorer is any function of ``(estimator, X, y)``, where higher is better. This one
# ignores X, and evaluates fixed queries about the three diseases.
# :func:`~sknbn.metrics.make_mae_scorer` makes one that queries every variable.
diseases = ["lung", "tub", "bronc"]
queries = sample_queries(truth, random_state=0).drop(columns=diseases)
expected = truth.predict_proba(queries, targets=diseases)


def score_disease_mae(estimator, X, y=None):
    return -mean_absolute_error(expected, estimator.predict_proba(queries), queries)


# %%
# The search
# ----------
# A numeric ``prior`` is a Dirichlet pseudocount, which is added to every count.
pseudocounts = [0.01, 0.03, 0.1, 0.3, 1, 3, 10]
search = GridSearchCV(
    pipeline,
    {"network__prior": [*pseudocounts, "pooled"]},
    scoring={"mae": score_disease_mae, "log_loss": make_masked_scorer()},
    refit="mae",
).fit(X)
print(search.best_params_)

# %%
# Compare the scores
# ------------------
# Both scores penalize a strong prior, but they differ on a weak one. Log loss is large
# when a rare event gets a probability near zero, while MAE barely changes. The pooled
# prior, which has no hyperparameter to tune, is near the optimum of each.
figure, axes = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
for ax, score, title, ylabel in [
    (axes[0], "mae", "Against the true network", "MAE on the diseases"),
    (axes[1], "log_loss", "On held-out rows", "log loss of masked values"),
]:
    *fixed, pooled = -search.cv_results_[f"mean_test_{score}"]
    ax.semilogx(pseudocounts, fixed, "o-", label="fixed pseudocount")
    ax.axhline(pooled, color="C1", linestyle="--", label="pooled (the default)")
    ax.set(title=title, xlabel="pseudocount", ylabel=ylabel)
    ax.set_xticks(pseudocounts, map(str, pseudocounts))
axes[0].legend(frameon=False)
plt.show()
