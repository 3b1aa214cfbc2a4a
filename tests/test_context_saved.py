"""Context in saved models."""

import io
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import block_diag, helmert
from scipy.special import softmax
from scipy.stats import multivariate_normal
from sklearn.preprocessing import KBinsDiscretizer, StandardScaler

import sknbn
from sknbn._io.migrations.context import ContrastCovariance

SAVED = Path(__file__).parent / "saved"


@pytest.fixture(scope="module")
def saved_path(tmp_path_factory):
    """A file with a Fourier term, a sparse term and their covariance."""
    rng = np.random.default_rng(0)
    ill = rng.integers(3, size=600)
    rows = pd.DataFrame({"ill": ill, "x": rng.normal(0, 3**ill), "y": rng.normal(ill)})
    context = {"x": StandardScaler(), "y": KBinsDiscretizer(12, strategy="uniform")}
    model = sknbn.BayesianNetworkEstimator([], context=context, random_state=0)
    model.fit(rows).save(path := tmp_path_factory.mktemp("saved") / "model")
    assert model.context_model_.covariances
    evidence = rows[["x", "y"]]
    assert (
        sknbn.load(path).predict_proba(evidence).equals(model.predict_proba(evidence))
    )
    return path


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.parametrize(
    "corrupt", [lambda a: a * np.nan, lambda a: a[None]], ids=["nan", "extra axis"]
)
@pytest.mark.parametrize("old_file", [None, "v2/measures.sknbn"])
def test_load_rejects_damage_to_any_array(saved_path, old_file, corrupt, tmp_path):
    with zipfile.ZipFile(SAVED / old_file if old_file else saved_path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    for damaged in (name for name in members if name.endswith(".npy")):
        np.save(buffer := io.BytesIO(), corrupt(np.load(io.BytesIO(members[damaged]))))
        with zipfile.ZipFile(tmp_path / "model", "w") as archive:
            for name, data in (members | {damaged: buffer.getvalue()}).items():
                archive.writestr(name, data)
        with pytest.raises(ValueError, match="damaged"):
            sknbn.load(tmp_path / "model")


@pytest.mark.parametrize("observed", [[0], [1], [0, 1], [0, 2], [0, 1, 2]])
def test_contrast_covariance_follows_bayes_rule_for_gaussian_terms(observed):
    """Two terms about three states, and a third that only corrects them."""
    rng, contrasts = np.random.default_rng(0), helmert(3)
    covariance = np.cov(rng.normal(size=(6, 12)))
    diagonal_blocks = block_diag(
        covariance[:2, :2], covariance[2:4, 2:4], np.zeros((2, 2))
    )
    # The means under which each of the two terms is its own log-likelihood ratio.
    means = diagonal_blocks @ np.tile(contrasts, (3, 1))
    halves = (means.reshape(3, 2, 3) * contrasts).sum(1) / 2
    means -= (halves @ contrasts.T).reshape(6, 1)

    logits = np.zeros((3, 3, 20))
    logits[observed] = rng.normal(size=(len(observed), 3, 20))
    kept = np.repeat(np.isin(range(3), observed), 2)
    values, observed_covariance = (
        np.concatenate(contrasts @ logits)[kept],
        covariance[kept][:, kept],
    )
    expected = [
        multivariate_normal(mean, observed_covariance).logpdf(values.T)
        for mean in means[kept].T
    ]

    combiner = ContrastCovariance(covariance, np.zeros((3, 3)), np.arange(3) < 2)
    assert_allclose(
        softmax(combiner.combine_logits(logits), axis=0),
        softmax(expected, axis=0),
        atol=1e-9,
    )
    if len(observed) == 1:
        assert_allclose(softmax(expected, axis=0), softmax(logits[observed[0]], axis=0))
