"""The experiments of Rabaey, De Boom and Demeester (2022), and the default understudy.

    python examples/benchmarks/paper.py [step_cost] [figure_3] [figure_4] [--out docs]

Figure 3 takes 10 to 20 minutes on one thread, and figure 4 about three.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import networkx as nx
import numpy as np
import pandas as pd
import torch
from common import time_call, use_threads
from scipy import stats
from skorch.callbacks import Callback

from sknbn import BayesianNetworkEstimator, NeuralBNUnderstudy
from sknbn.datasets import load_asia
from sknbn.metrics import sample_mae, total_mae

ASIA = load_asia()
MODELS = {
    "K2 network": BayesianNetworkEstimator(prior="k2"),
    "plain": NeuralBNUnderstudy.from_paper("plain"),
    "reg": NeuralBNUnderstudy.from_paper("reg"),
    "cor": NeuralBNUnderstudy.from_paper("cor"),
    "default": NeuralBNUnderstudy(),
}
COLORS = dict(zip(MODELS, ["C7", "C0", "C2", "C1", "C3"], strict=True))


def compute_errors(name, n_rows, seed, dag=ASIA.dag_):
    model = MODELS[name].set_params(random_state=seed)
    model.fit(ASIA.sample(n_rows, random_state=seed), dag=dag)
    return {"total": total_mae(model, ASIA), "sample": sample_mae(model, ASIA)}


class FirstBatchRecorder(Callback):
    """Records the first training batch."""

    def on_batch_begin(self, net, batch, **_):
        vars(self).setdefault("batch", batch)


def run_step_cost(output_directory, n_epochs=20):
    """A whole fit, per step, against a plain torch loop over one batch of 16 rows."""
    X, recorder, n_steps = (
        ASIA.sample(1000, random_state=0),
        FirstBatchRecorder(),
        63 * n_epochs,
    )
    net = NeuralBNUnderstudy.from_paper(max_epochs=1, callbacks=[recorder]).fit(X).net_
    optimizer, (evidence, targets) = (
        torch.optim.Adam(net.module_.parameters()),
        recorder.batch,
    )

    def run_torch_loop():
        for _ in range(n_steps):
            optimizer.zero_grad()
            net.criterion_(net.module_(evidence), targets).backward()
            optimizer.step()

    for strategy in "plain", "reg", "cor":
        model = NeuralBNUnderstudy.from_paper(
            strategy, dag=ASIA.dag_, max_epochs=n_epochs
        )
        pairs = [
            (time_call(lambda: model.fit(X))[1], time_call(run_torch_loop)[1])
            for _ in range(3)
        ]
        fit_ms, loop_ms = np.min(pairs, axis=0) / n_steps * 1000
        print(
            f"{strategy:6}{fit_ms:.2f} ms a step, loop {loop_ms:.2f} ms: "
            f"{fit_ms / loop_ms:.2f}x"
        )


def run_figure_3(output_directory):
    """Error against the number of rows, with 95% intervals over seeds."""
    runs = pd.DataFrame(
        {"model": name, "rows": n_rows, **compute_errors(name, n_rows, seed)}
        for n_rows, n_seeds in {100: 10, 30: 10, 300: 5, 1000: 5}.items()
        for seed in range(n_seeds)
        for name in MODELS
    )
    groups = runs.groupby(["model", "rows"])
    means, margins = (
        groups.mean(),
        groups.sem() * stats.t.ppf(0.975, groups.count() - 1),
    )
    print(means.unstack("rows").round(3).to_string())

    figure, axes = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
    for ax, kind in zip(axes, means, strict=True):
        for name, color in COLORS.items():
            mean, margin = means[kind][name], margins[kind][name]
            ax.plot(mean, "o-", color=color, label=name)
            ax.fill_between(
                mean.index, mean - margin, mean + margin, color=color, alpha=0.12, lw=0
            )
        ax.set(xscale="log", xlabel="training rows", ylabel=f"{kind} MAE", ylim=0)
        ax.set_xticks(mean.index, map(str, mean.index))
    axes[1].legend(frameon=False)
    figure.savefig(output_directory / "sample_efficiency.png", dpi=110)


def run_figure_4(output_directory, n_graphs=5):
    """Total error with the true graph, and with one edge removed or added.

    Each graph has its own sample. The panel with 10,000 rows tests the correction of a
    missing edge, and omits the paper's strategies, which would take hours.
    """
    rng, edges = np.random.default_rng(0), list(ASIA.dag_.edges)
    removed = [
        [edge for edge in edges if edge != removed_edge] for removed_edge in edges
    ]
    added = [[*edges, new] for new in sorted(nx.non_edges(ASIA.dag_))]
    added = [dag for dag in added if nx.is_directed_acyclic_graph(nx.DiGraph(dag))]
    graphs = {"true graph": [edges] * n_graphs} | {
        change: [dags[i] for i in rng.choice(len(dags), n_graphs, replace=False)]
        for change, dags in {"edge removed": removed, "edge added": added}.items()
    }
    panels = {(change, 100): list(MODELS) for change in graphs}
    panels["edge removed", 10_000] = ["K2 network", "default"]

    figure, axes = plt.subplots(
        1, 4, figsize=(12, 3.6), sharey=True, width_ratios=[2, 2, 2, 1], layout="tight"
    )
    for ax, ((change, n_rows), names) in zip(axes, panels.items(), strict=True):
        totals = pd.DataFrame(
            {name: compute_errors(name, n_rows, seed, dag)["total"] for name in names}
            for seed, dag in enumerate(graphs[change])
        )
        print(change, n_rows, totals.mean().round(3).to_dict(), flush=True)
        labels = [name.replace(" ", "\n") for name in names]
        boxes = ax.boxplot(
            totals, tick_labels=labels, patch_artist=True, medianprops={"color": "k"}
        )
        for box, name in zip(boxes["boxes"], names, strict=True):
            box.set(facecolor=COLORS[name], alpha=0.7)
        ax.set_title(f"{change}\n{n_rows:,} rows")
    axes[0].set(ylabel="total MAE", ylim=0)
    figure.savefig(output_directory / "wrong_graph.png", dpi=110)


if __name__ == "__main__":
    jobs = {
        job.__name__.removeprefix("run_"): job
        for job in (run_step_cost, run_figure_3, run_figure_4)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(jobs))
    parser.add_argument("--out", type=Path, default=Path(), help="where figures go")
    options = parser.parse_args()
    use_threads(1)
    for name in options.jobs:
        jobs[name](options.out)
