"""Context columns (free text and continuous values) as soft evidence.

    python examples/benchmarks/context.py measurement
    python examples/benchmarks/context.py tables --data DIRECTORY
    python examples/benchmarks/context.py notes --data DIRECTORY
    python examples/benchmarks/context.py test --data DIRECTORY

DIRECTORY has tables/NAME.csv, UCI tables whose last column is the class, with their
numeric columns listed in tables/measurements.json. It also has
clinical_notes/{train,test}.csv, the simulated patients of Rabaey, Deleu, Heytens and
Demeester (2024), from github.com/prabaey/bn-text. The jobs that read those need the
`text` extra, and download a sentence encoder. Only `test` reads the test rows.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import pandas as pd
from common import time_call, use_threads
from scipy import sparse
from scipy.special import softmax
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, log_loss
from sklearn.model_selection import GridSearchCV, StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

from sknbn import BayesianNetworkEstimator, NetworkClassifier
from sknbn.datasets import load_asia
from sknbn.metrics import mean_absolute_error, sample_queries

SEEDS = range(5)
FOLDS = StratifiedKFold(shuffle=True, random_state=0)
TABLES = ["diabetes", "heart_c", "colic", "credit_g", "sick"]
DIAGNOSES, SYMPTOMS = ["pneu", "inf"], ["dysp", "cough", "nasal"]
DAG = [("season", "pneu"), ("season", "inf"), ("pneu", "dysp"), ("pneu", "cough")]
DAG += [("inf", "cough"), ("inf", "nasal")]


def make_network(dag, context):
    return BayesianNetworkEstimator(dag, context=context, random_state=0)


def make_logistic_regression():
    grid = {"C": np.logspace(-2, 3, 6)}
    return GridSearchCV(LogisticRegression(max_iter=1000), grid, scoring="neg_log_loss")


def benchmark_measurement(data_directory, shift=1.5):
    """A unit Gaussian whose mean is `shift` with bronchitis, and 0 without."""
    asia, errors = load_asia(), []
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        X, test_rows = (asia.sample(5000, random_state=rng) for _ in range(2))
        for table in X, test_rows:
            table["level"] = rng.normal(shift * (table["bronc"] == "yes"))
        mask = sample_queries(asia, 5000, random_state=rng).isna().assign(level=False)
        evidence = test_rows.mask(mask)
        plain = evidence.drop(columns="level")

        # Bayes' rule: weight the exact posteriors with and without bronchitis.
        with np.errstate(divide="ignore"):
            logits = np.log(asia.predict_proba(plain)["bronc"].to_numpy())
        logits[:, 0] += shift * (test_rows["level"] - shift / 2)
        expected = sum(
            asia.predict_proba(plain.assign(bronc=state)).mul(weight, axis=0)
            for state, weight in zip(
                ["yes", "no"], softmax(logits, axis=1).T, strict=True
            )
        )

        context = {"level": StandardScaler()}
        model = make_network(asia.dag_, context).fit(X)
        edges = [-np.inf, *X["level"].quantile([0.2, 0.4, 0.6, 0.8]), np.inf]
        X, in_bins = (t.assign(level=pd.cut(t["level"], edges)) for t in (X, evidence))
        binned = BayesianNetworkEstimator([*asia.dag_.edges, ("bronc", "level")]).fit(X)
        answers = {
            "context": model.predict_proba(evidence),
            "five bins": binned.predict_proba(in_bins),
        }
        errors.append(
            {k: mean_absolute_error(expected, a, plain) for k, a in answers.items()}
        )
    print(pd.DataFrame(errors).agg(["mean", "max"]).round(4).to_string())


def benchmark_tables(data_directory):
    """Cross-validate the class's log loss, also with some continuous values masked."""
    numeric = json.loads((data_directory / "tables" / "measurements.json").read_text())
    for name in TABLES:
        X = pd.read_csv(data_directory / "tables" / f"{name}.csv", dtype=str)
        y, numbers = X.pop(X.columns[-1]), numeric[name]
        labels = [c for c in X if c not in numbers and X[c].nunique() > 1]
        X = X[labels].astype("category").join(X[numbers].astype(float))
        filled = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
        encoder = make_column_transformer(
            (filled, numbers), (OneHotEncoder(handle_unknown="ignore"), labels)
        )
        context = dict.fromkeys(numbers, StandardScaler())
        models = {
            "context": NetworkClassifier(make_network(None, context)),
            "logistic regression": make_pipeline(encoder, make_logistic_regression()),
            "forest": make_pipeline(
                encoder, RandomForestClassifier(300, random_state=0)
            ),
        }
        for fraction in 0, 0.3:
            mask = np.random.default_rng(0).random(X[numbers].shape) < fraction
            rows = X[labels].join(X[numbers].mask(mask))
            line = f"{name:9}{fraction:4.0%} masked"
            for label, model in models.items():
                scores = cross_val_score(
                    model, rows, y, cv=FOLDS, scoring="neg_log_loss"
                )
                line += f"   {label} {-scores.mean():.3f}"
            print(line, flush=True)


def read_notes(data_directory, part):
    table = pd.read_csv(data_directory / "clinical_notes" / f"{part}.csv")
    return table.drop(columns=["fever", "pain"])


def make_transformers(table):
    """Encode once, so that the folds share the work and the timings leave it out."""
    from skrub import LLMEncoder

    texts = table["text"].dropna().str.strip().drop_duplicates()
    encoder = LLMEncoder("sentence-transformers/all-MiniLM-L6-v2", n_components=None)
    vectors = encoder.fit_transform(texts).set_axis(texts)
    minilm = FunctionTransformer(
        lambda column: vectors.loc[column.str.strip()].to_numpy()
    )
    words = TfidfVectorizer(ngram_range=(1, 2))
    return {"words": words, "words, MiniLM": make_union(minilm, words)}


def predict_diagnoses(train, cases, transformer):
    """Return each model's risk of each diagnosis, from the symptoms and the note."""
    model, with_notes = (
        make_network(DAG, {"text": transformer}),
        train.dropna(subset="text"),
    )
    _, seconds = time_call(lambda: model.fit(train))
    print(f"a fit took {seconds:.0f} s", flush=True)
    evidence, risks = cases.drop(columns=DIAGNOSES), {}
    both = pd.concat([with_notes, cases])
    dummies = sparse.csr_array(pd.get_dummies(both[["season", *SYMPTOMS]], dtype=float))
    words = transformer.fit(with_notes["text"]).transform(both["text"])
    features = sparse.hstack([dummies, words], "csr")
    for name in DIAGNOSES:
        for label, rows in (
            ("context", evidence),
            ("no note", evidence.assign(text="")),
        ):
            risks[name, label] = model.predict_proba(rows)[name, "yes"]
        baseline = make_logistic_regression().fit(
            features[: len(with_notes)], with_notes[name]
        )
        risks[name, "logistic regression"] = baseline.predict_proba(
            features[len(with_notes) :]
        )[:, 1]
    return pd.DataFrame(risks, cases.index)


def print_metrics(label, cases, risks):
    """Print each figure with a 95% interval, from resampling the patients."""
    resamples = np.random.default_rng(0).integers(len(cases), size=(200, len(cases)))
    for name, model in risks:
        y, p = (
            (cases[name] == "yes").to_numpy(),
            risks[name, model][cases.index].to_numpy(),
        )
        line = f"{label:15}{name:6}{model:21}"
        for title, metric in ("AP", average_precision_score), ("log loss", log_loss):
            low, high = np.percentile(
                [metric(y[d], p[d]) for d in resamples], [2.5, 97.5]
            )
            line += f"{title} {metric(y, p):.3f} ({low:.3f}-{high:.3f})   "
        print(line, flush=True)


def benchmark_notes(data_directory):
    """Cross-validate on the training rows."""
    train = read_notes(data_directory, "train")
    with_notes = train.dropna(subset="text")
    parts = [
        with_notes.iloc[rows] for _, rows in FOLDS.split(with_notes, with_notes["pneu"])
    ]
    for label, transformer in make_transformers(train).items():
        risks = [
            predict_diagnoses(train.drop(part.index), part, transformer)
            for part in parts
        ]
        print_metrics(label, with_notes, pd.concat(risks))


def benchmark_test_set(data_directory):
    train, cases = (
        read_notes(data_directory, "train"),
        read_notes(data_directory, "test"),
    )
    transformer = make_transformers(pd.concat([train, cases]))[label := "words, MiniLM"]
    print_metrics(label, cases, predict_diagnoses(train, cases, transformer))


JOBS = {
    "measurement": benchmark_measurement,
    "tables": benchmark_tables,
    "notes": benchmark_notes,
    "test": benchmark_test_set,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("--data", type=Path)
    options = parser.parse_args()
    use_threads(1)
    JOBS[options.job](options.data)
