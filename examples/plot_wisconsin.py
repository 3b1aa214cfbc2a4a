"""
Classification with missing data
================================

Are a classifier's probabilities calibrated when some of a biopsy's nine scores are
missing? A Bayesian network needs no imputation: it marginalizes the missing values.
"""

# %%
# Three classifiers
# -----------------
# Naive Bayes is the network in which the class is the only parent. It overcounts
# correlated scores, so we also calibrate it, like any scikit-learn classifier. The
# baseline imputes each missing value with the median.
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from sklearn.calibration import CalibratedClassifierCV, calibration_curve
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import StratifiedKFold
from sklearn.pipeline import make_pipeline

from sknbn import BayesianNetworkEstimator, NetworkClassifier
from sknbn.datasets import load_wisconsin

X = load_wisconsin()
y = X.pop("class") == "malignant"

network = BayesianNetworkEstimator([("class", score) for score in X])
naive = NetworkClassifier(network, target="class")
classifiers = {
    "naive Bayes": naive,
    "naive Bayes, calibrated": CalibratedClassifierCV(naive, cv=3),
    "median, then logistic": make_pipeline(
        SimpleImputer(strategy="median"), LogisticRegression()
    ),
}

# %%
# Mask scores in the test rows
# ----------------------------
# The classifiers are fitted to the original data, which have 16 missing values. Each
# test row is then predicted from one to nine randomly chosen scores, five times each.
rng, folds = np.random.default_rng(0), []
for train, test in StratifiedKFold(shuffle=True, random_state=0).split(X, y):
    rows = test.repeat(9 * 5)
    n_kept = np.arange(len(rows)) % 9 + 1
    ranks = rng.random((len(rows), 9)).argsort(1)
    evidence = X.iloc[rows].where(ranks < n_kept[:, None])
    fold = pd.DataFrame({"malignant": y.to_numpy()[rows], "scores": n_kept})
    for name, classifier in classifiers.items():
        classifier.fit(X.iloc[train], y.iloc[train])
        fold[name] = classifier.predict_proba(evidence)[:, 1]
    folds.append(fold)

cases = pd.concat(folds)
losses = pd.DataFrame.from_dict(
    {
        n: {name: log_loss(group["malignant"], group[name]) for name in classifiers}
        for n, group in cases.groupby("scores")
    },
    orient="index",
)
print(losses.round(3))

# %%
# Compare the probabilities
# -------------------------
# Naive Bayes is accurate with few scores. With many it is overconfident, and its loss
# rises again. Calibration removes that rise, but underestimates intermediate risks. The
# baseline is as accurate with all nine scores. But the median is a typical benign
# score, so with missing values it greatly underestimates the risk.
figure, (left, right) = plt.subplots(1, 2, figsize=(9, 4), layout="constrained")
losses.plot(ax=left, marker="o", xlabel="scores observed", ylabel="log loss", ylim=0)
left.set_title("Loss, by the amount of evidence")
right.axline((0, 0), (1, 1), color="grey", linewidth=0.8)
for name in classifiers:
    frequency, predicted = calibration_curve(cases["malignant"], cases[name])
    right.plot(predicted, frequency, "o-")
right.set(title="Calibration, over all cases", xlabel="predicted probability")
right.set(ylabel="observed frequency of malignancy")
plt.show()
