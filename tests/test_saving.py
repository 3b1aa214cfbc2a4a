"""Saved models. To add files of a new format version: python tests/test_saving.py"""

import datetime as dt
import io
import json
import pickle
import subprocess
import sys
import zipfile
from decimal import Decimal
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import FunctionTransformer, KBinsDiscretizer, StandardScaler
from skorch.callbacks import EarlyStopping

import sknbn
from sknbn import (
    AveragedNetworks,
    BayesianNetworkEstimator,
    NetworkClassifier,
    NetworkImputer,
    NeuralBNUnderstudy,
)
from sknbn._io.migrations import VERSION
from sknbn.structure import PCSearch, ScoreSearch

SAVED_DIRECTORY = Path(__file__).parent / "saved"
DAG = [("level", "ill"), (7, "ill")]
ROWS = pd.DataFrame(
    {
        "level": pd.Categorical(
            ["very low", "a,b", "é", "é"] * 10, ["very low", "é", "a,b"], True
        ),
        7: [1, 2, 1, 2, None] * 8,
        "ill": [False, False, True, True] * 10,
    }
)
CONTEXT = {
    "note": ["all fine", "fine", "bad cough", "cough"] * 10,
    "age": [20, 30, 60, 70] * 10,
}
NUMERIC_CONTEXT = {
    "straight": [0, 2, 0.5, 3, 1] * 8,
    "curved": [-3, 0, 1, 1, 3, 0, 1, 1] * 5,
}
EVIDENCE = ROWS.head(5).drop(columns="ill")


def make_threshold_rows():
    X = pd.concat([ROWS] * 15, ignore_index=True)
    X["dose"] = np.random.default_rng(0).uniform(0, 8, len(X))
    return X.assign(ill=X["dose"].between(2.3, 5.9) ^ (X["level"] == "é"))


def fit_each_kind():
    small_params = {"max_steps": 30, "hidden_size": 4, "random_state": 0}
    context = {"note": TfidfVectorizer(), "age": StandardScaler()}
    models = {
        "exact": BayesianNetworkEstimator(
            DAG, prior={"ill": pd.Series({True: 1, False: 2})}
        ),
        "averaged": AveragedNetworks([DAG, []]),
        "distilled": NeuralBNUnderstudy(
            DAG, strategy="distill", callbacks=[EarlyStopping()], **small_params
        ),
        "plain": NeuralBNUnderstudy(strategy="plain", **small_params),
        "blend": NeuralBNUnderstudy(**small_params),
        "paper": NeuralBNUnderstudy.from_paper("reg", dag=DAG, **small_params),
        "imputer": NetworkImputer(BayesianNetworkEstimator(ScoreSearch(required=DAG))),
        "search": PCSearch(),
        "noisy_max": BayesianNetworkEstimator(DAG, distributions={"ill": "noisy_max"}),
        "prior_network": BayesianNetworkEstimator(
            prior=BayesianNetworkEstimator(DAG, prior="k2").fit(ROWS[:15])
        ),
    }
    classifier = NetworkClassifier(BayesianNetworkEstimator(DAG))
    return {name: model.fit(ROWS) for name, model in models.items()} | {
        "context": NeuralBNUnderstudy(DAG, context=context, **small_params).fit(
            ROWS.assign(**CONTEXT)
        ),
        "measures": NeuralBNUnderstudy(
            DAG,
            context=dict.fromkeys(NUMERIC_CONTEXT, StandardScaler()),
            **small_params,
        ).fit(ROWS.assign(**NUMERIC_CONTEXT)),
        "numeric": NeuralBNUnderstudy([*DAG, ("ill", "dose")], **small_params).fit(
            ROWS.assign(dose=np.linspace(0, 3, len(ROWS)) + 5 * ROWS["ill"])
        ),
        "regression": BayesianNetworkEstimator(
            [*DAG, ("dose", "ill")], distributions="regression", random_state=0
        ).fit(make_threshold_rows()[:120]),
        "trees": NeuralBNUnderstudy([], target="ill", **small_params).fit(
            make_threshold_rows()
        ),
        "sampled": AveragedNetworks(n_graphs=3).fit(ROWS),
        "classifier": classifier.fit(ROWS.drop(columns="ill"), ROWS["ill"]),
    }


def compute_outputs(model):
    """Return numbers that depend on all that a model has learned."""
    if isinstance(model, PCSearch):
        return np.array(
            [model.cpdag_.has_edge(u, v) for u in ROWS for v in ROWS], float
        )
    if isinstance(model, NetworkImputer):
        return model.transform(EVIDENCE)[[7, "ill"]].to_numpy(float).ravel()
    names = getattr(model, "context_", ())
    context = {name: (CONTEXT | NUMERIC_CONTEXT)[name][:5] for name in names}
    evidence = EVIDENCE.assign(**context)
    scores = model.score_samples(evidence) if hasattr(model, "states_") else []
    if "dose" in model.columns_:
        scores = np.append(scores, model.predict(evidence)["dose"])
        evidence["dose"] = [0.2, 2.5, 6.1, 7.7, None]
    return np.append(model.predict_proba(evidence), scores)


@pytest.fixture(scope="module")
def models():
    return fit_each_kind()


def test_load_in_subprocess_gives_identical_outputs(models, tmp_path):
    for name, model in models.items():
        model.save(tmp_path / f"{name}.sknbn")
    script = (
        "import json, pathlib, sys, torch, sknbn;"
        "from test_saving import compute_outputs;"
        "torch.set_num_threads(1); paths = pathlib.Path(sys.argv[1]).iterdir();"
        "outputs = {p.stem: compute_outputs(sknbn.load(p)).tolist() for p in paths};"
        "print(json.dumps(outputs))"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", script, tmp_path], cwd=SAVED_DIRECTORY.parent
    )
    assert json.loads(output) == {
        name: compute_outputs(m).tolist() for name, m in models.items()
    }


def test_load_restores_all_public_attributes(models, tmp_path):
    def get_public_attributes(model):
        return {name for name in vars(model) if not name.startswith("_")}

    for model in models.values():
        model.save(tmp_path / "model")
        loaded = sknbn.load(tmp_path / "model")
        assert get_public_attributes(loaded) == get_public_attributes(model)
        assert loaded.columns_ == model.columns_
        if hasattr(model, "states_"):
            assert repr(loaded.states_) == repr(model.states_)
            assert list(loaded.dag_.edges) == list(model.dag_.edges)
            assert_frame_equal(
                loaded.sample(9, random_state=0), model.sample(9, random_state=0)
            )
        if getattr(model, "callbacks", None) is None:
            assert repr(clone(loaded)) == repr(model)


def test_partial_fit_continues_after_load(models, tmp_path):
    models["exact"].save(tmp_path / "model")
    loaded, duplicate = (
        sknbn.load(tmp_path / "model"),
        pickle.loads(pickle.dumps(models["exact"])),
    )
    assert_array_equal(
        compute_outputs(loaded.partial_fit(ROWS[:7])),
        compute_outputs(duplicate.partial_fit(ROWS[:7])),
    )
    assert loaded.query("ill", do={7: 1}).sum() == pytest.approx(1)


def test_pickle_and_joblib_preserve_outputs(models, tmp_path):
    joblib.dump(models, tmp_path / "models")
    for duplicates in (
        joblib.load(tmp_path / "models"),
        pickle.loads(pickle.dumps(models)),
    ):
        for name, model in models.items():
            assert_array_equal(
                compute_outputs(duplicates[name]), compute_outputs(model)
            )


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_load_reads_every_format_version(version, models):
    expected = json.loads(
        (SAVED_DIRECTORY / f"v{version}" / "answers.json").read_text()
    )
    assert expected.keys() <= models.keys()
    for name, outputs in expected.items():
        assert_allclose(
            compute_outputs(
                sknbn.load(SAVED_DIRECTORY / f"v{version}" / f"{name}.sknbn")
            ),
            outputs,
            atol=1e-5,
        )


@pytest.mark.parametrize(
    "labels",
    [
        [0.5, np.inf],
        [(1, "a"), (2, "b")],
        [b"x", Decimal("1.10"), dt.date(2020, 1, 2), dt.time(9, 30)],
        pd.cut([1, 5], [0, 2, np.inf]),
        pd.date_range("2020", periods=2, tz="Europe/Brussels"),
        pd.period_range("2020", periods=2, freq="Q"),
        pd.to_timedelta([1, 2], unit="D"),
    ],
    ids=repr,
)
def test_load_preserves_label_types(labels, tmp_path):
    X = pd.DataFrame({"a": pd.Series(labels)})
    model = BayesianNetworkEstimator([], random_state=np.random.RandomState(0)).fit(X)
    model.save(tmp_path / "model")
    loaded = sknbn.load(tmp_path / "model")
    assert repr(loaded.states_) == repr(model.states_)
    assert_frame_equal(loaded.sample(5), model.sample(5))


def rewrite_archive(source, change):
    target = source.with_suffix(".new")
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))
    return target


def test_load_explains_unreadable_files(asia, tmp_path):
    asia.save(path := tmp_path / "model")
    newer = rewrite_archive(
        path, lambda _, data: data.replace(b'"version": %d' % VERSION, b'"version": 99')
    )
    with pytest.raises(ValueError, match="version 99, which is newer"):
        sknbn.load(newer)
    contents = path.read_bytes()
    for length in 0, 3, len(contents) // 2, len(contents) - 1:
        path.write_bytes(contents[:length])
        with pytest.raises(ValueError, match="truncated"):
            sknbn.load(path)
    path.write_bytes(pickle.dumps(asia))
    with pytest.raises(ValueError, match="not a model saved by sknbn"):
        sknbn.load(path)


def make_array_edit(change, index=0):
    """Return an edit for `rewrite_archive` that applies `change` to one array."""

    def edit_member(name, data):
        if name != f"{index}.npy":
            return data
        np.save(buffer := io.BytesIO(), change(np.load(io.BytesIO(data))))
        return buffer.getvalue()

    return edit_member


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.parametrize(
    "change",
    [
        lambda a: a * np.nan,
        lambda a: a[..., 1:],
        lambda a: a.astype(str),
        lambda a: a[None],
    ],
    ids=["nan", "truncated", "text", "extra_axis"],
)
@pytest.mark.parametrize(
    "kind",
    [
        "imputer",
        "averaged",
        "plain",
        "distilled",
        "blend",
        "noisy_max",
        "prior_network",
        "old",
    ],
)
def test_load_detects_damage_to_any_array(models, kind, change, tmp_path):
    path = tmp_path / "model"
    if kind == "old":
        path.write_bytes((SAVED_DIRECTORY / "v2" / "imputer.sknbn").read_bytes())
    else:
        models[kind].save(path)
    with zipfile.ZipFile(path) as archive:
        arrays = (name for name in archive.namelist() if name.endswith(".npy"))
        indices = [name[:-4] for name in arrays if np.load(archive.open(name)).size]
    assert indices
    for index in indices:
        with pytest.raises(ValueError, match="damaged"):
            sknbn.load(rewrite_archive(path, make_array_edit(change, index)))


@pytest.mark.parametrize(
    "change",
    [
        make_array_edit(lambda table: 5 * table),
        make_array_edit(lambda table: table + np.array([-1, 1])),
        lambda _, data: data.replace(b'"estimate_"', b'"estimAte_"'),
        lambda _, data: data.replace(b'"dag_is_given_"', b'"query"'),
        lambda _, data: data.replace(b'["yes", "no"]', b'["yes", "yes"]'),
        lambda _, data: data.replace(b'{"tuple": [1]}', b'{"tuple": [3]}'),
        lambda _, data: data.replace(b'"Graph"', b'"Popen"'),
    ],
)
def test_load_rejects_invalid_fitted_state(asia, change, tmp_path):
    asia.save(path := tmp_path / "model")
    with pytest.raises(ValueError, match="damaged"):
        sknbn.load(rewrite_archive(path, change))


def test_bit_flip_is_detected_or_harmless(models, tmp_path):
    models["exact"].save(path := tmp_path / "model")
    contents, expected, n_detected = (
        path.read_bytes(),
        compute_outputs(models["exact"]),
        0,
    )
    for offset in range(4, len(contents), 5):
        flipped = bytearray(contents)
        flipped[offset] ^= 1 << offset % 8
        path.write_bytes(flipped)
        try:
            loaded = sknbn.load(path)
        except ValueError as error:
            assert "damaged" in str(error)  # noqa: PT017
            n_detected += 1
        else:
            assert_array_equal(compute_outputs(loaded), expected)
    assert n_detected > len(contents) / 10


@pytest.mark.parametrize("member", ["0.npy", "model.json", "9.skops"])
def test_load_rejects_oversized_members(member, tmp_path, monkeypatch):
    monkeypatch.setattr("sknbn._io.archive.MAX_GROWTH", 10**6)
    data = bytes(2 * 10**6)
    if member.endswith("skops"):
        with zipfile.ZipFile(
            inner := io.BytesIO(), "w", zipfile.ZIP_DEFLATED
        ) as archive:
            archive.writestr("0.npy", data)
        data = inner.getvalue()
    with zipfile.ZipFile(
        path := tmp_path / "model", "w", zipfile.ZIP_DEFLATED
    ) as archive:
        archive.writestr(member, data)
    with pytest.raises(ValueError, match=r"MiB unpacked, and the limit .* max_bytes"):
        sknbn.load(path)


def test_save_keeps_large_cpt_within_decompression_limit(tmp_path, monkeypatch):
    for module in "archive", "values":
        monkeypatch.setattr(f"sknbn._io.{module}.MAX_GROWTH", 10**6)
    X = pd.DataFrame([[0] * 18, [1] * 18])
    model = BayesianNetworkEstimator([(i, 17) for i in range(17)], prior="k2").fit(X)
    model.save(path := tmp_path / "model")
    assert_array_equal(sknbn.load(path).score_samples(X), model.score_samples(X))
    with pytest.raises(ValueError, match="max_bytes"):
        sknbn.load(path, max_bytes=1000)


def test_load_rejects_pickle_member(asia, tmp_path):
    asia.save(path := tmp_path / "model")
    swapped = rewrite_archive(
        path, lambda name, data: pickle.dumps([1]) if name.endswith("npy") else data
    )
    with pytest.raises(ValueError, match="pickle"):
        sknbn.load(swapped)


def test_load_trusts_kbins_discretizer(tmp_path):
    context = {"age": KBinsDiscretizer(2, strategy="uniform")}
    model = NeuralBNUnderstudy(context=context, max_steps=1)
    model.fit(ROWS.assign(age=CONTEXT["age"])).save(tmp_path / "model")
    assert_array_equal(
        compute_outputs(sknbn.load(tmp_path / "model")), compute_outputs(model)
    )


def to_decades(ages):
    return ages // 10


def test_user_function_needs_trusted_and_failed_save_keeps_file(tmp_path):
    X, path = ROWS.assign(age=CONTEXT["age"]), tmp_path / "model"
    model = NeuralBNUnderstudy(
        context={"age": FunctionTransformer(to_decades)}, max_steps=1
    )
    with pytest.raises(NotFittedError):
        model.save(path)
    expected = compute_outputs(model.fit(X))
    model.save(path)
    with pytest.raises(TypeError, match="lambdas"):
        model.set_params(context__age__func=lambda x: x).fit(X).save(path)
    assert list(tmp_path.iterdir()) == [path]

    with pytest.raises(ValueError, match=r"trusted=\['test_saving.to_decades'\]"):
        sknbn.load(path)
    assert_array_equal(
        compute_outputs(sknbn.load(path, trusted=["test_saving.to_decades"])), expected
    )


def test_load_falls_back_to_cpu_without_gpu(asia, tmp_path, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    model = pickle.loads(pickle.dumps(asia)).set_params(device="cuda")
    model.save(tmp_path / "model")
    for duplicate in sknbn.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        assert duplicate.query("smoke").tolist() == [0.5, 0.5]


if __name__ == "__main__":
    (output_directory := SAVED_DIRECTORY / f"v{VERSION}").mkdir(parents=True)
    fitted = fit_each_kind()
    for kind, estimator in fitted.items():
        estimator.save(output_directory / f"{kind}.sknbn")
    outputs = {
        kind: compute_outputs(estimator).tolist() for kind, estimator in fitted.items()
    }
    (output_directory / "answers.json").write_text(json.dumps(outputs) + "\n")
