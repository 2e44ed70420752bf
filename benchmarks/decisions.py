"""Forecasts to act on: totals over the horizon, a hierarchy, a gap before the horizon, and the verdict."""

import argparse
from dataclasses import replace

import numpy as np
import pandas as pd
from hierarchicalforecast.methods import MinTrace

from tta_plugin import TTAPredictor, backtest
from tta_plugin.arrays import DECILES

from . import data
from .cache import cell
from .common import Rows, show, table_parser
from .tasks import DECILE_COLUMNS, Task, load, specifications

LEVELS = np.array(DECILES)
DRAWS = 1000


def totals_of(name: str, base: str, validation: bool) -> dict[str, float]:
    """One tick per cutoff. The losses are of the deciles of the total, scaled by series as in the suite."""
    task = load(name, validation)
    predictor = task.predictor(base)
    random = np.random.default_rng(0)
    found = {"paths": [], "summed": [], "independent": []}
    actuals = []
    for cutoff in task.cutoffs():
        past = task.df[task.df["ds"] <= cutoff]
        future = task.df[task.df["ds"] > cutoff].groupby("unique_id").head(task.horizon)
        ahead = future[["unique_id", "ds", *task.future_covariates]] if task.future_covariates else None
        issued = predictor.predict_df(past, ahead)
        actual = (
            issued[["unique_id", "ds"]].merge(future, how="left")["y"].to_numpy().reshape(-1, task.horizon)
        )
        known = ~np.isnan(actual)

        # A window with missing actuals is scored on the total of its other steps.
        paths = predictor.predict_df(past, ahead, output="samples", num_samples=DRAWS)["value"].to_numpy()
        paths = paths.reshape(len(actual), DRAWS, -1) * known[:, None]
        totals = predictor.predict_df(past, ahead, cumulative=True).groupby("unique_id", sort=False).last()
        partial = np.quantile(paths.sum(2), LEVELS, 1, method="nearest").T
        found["paths"].append(np.where(known.all(1)[:, None], totals[DECILE_COLUMNS], partial))
        shuffled = random.permuted(paths, axis=1).sum(2)
        found["independent"].append(np.quantile(shuffled, LEVELS, 1, method="nearest").T)
        by_lead = issued[DECILE_COLUMNS].to_numpy().reshape(*actual.shape, -1)
        found["summed"].append((by_lead * known[..., None]).sum(1))
        table = pd.DataFrame({"unique_id": totals.index, "y": np.nansum(actual, 1)})
        actuals.append(table.assign(y=table["y"].where(known.any(1))))
    scores = {}
    for kind, parts in found.items():
        table = pd.concat(actuals, ignore_index=True)
        table[DECILE_COLUMNS] = np.concatenate(parts)
        table = table.dropna()
        scores[kind] = task.scaled_quantile_loss(table)
        scores[f"{kind} coverage"] = float(table["y"].between(table["0.1"], table["0.9"]).mean())
    return scores


def totals(args: argparse.Namespace) -> Rows:
    """The total over the horizon: coverage of the 80% interval, and the paths' gain in pinball loss."""
    rows = {}
    for name, spec in specifications().items():
        if spec["freq"][0] in "DWM":
            found = cell(totals_of, name, args.base, args.validation)
            rows[name] = {
                f"Covered, {kind}": 100 * found[f"{kind} coverage"]
                for kind in ("paths", "summed", "independent")
            }
            rows[name] |= {
                f"Gain over {kind}": 100 * (1 - found["paths"] / found[kind])
                for kind in ("summed", "independent")
            }
            yield name, rows[name]
    yield "Mean", pd.DataFrame(rows).mean(axis=1).to_dict()


def hierarchy(args: argparse.Namespace) -> Rows:
    """All 85 series of Australian tourism: the median's MASE by level, and how well the means add up."""
    task = replace(load("aus_tourism_1Q"), df=data.read("suite/aus_tourism_1Q.parquet"))
    if args.validation:
        task = replace(task, df=task.df[task.df["ds"] <= task.cutoffs()[0]], windows=12)
    parents = task.df.groupby("unique_id")["parent"].first()
    task = replace(task, df=task.df[["unique_id", "ds", "y"]])
    depth = parents.isin(parents.index).astype(int) + parents.map(parents).isin(parents.index)
    ids = depth.sort_values(kind="stable").index
    regions = ids[depth[ids] == 2]
    sums = np.array(
        [[depth[id] == 0 or id in (region, parents[region]) for region in regions] for id in ids], float
    )

    runs = {
        "Frozen": task.backtest(args.base, "none"),
        "Adapted": task.backtest(args.base),
        "Adapted, with `hierarchy`": task.backtest(args.base, hierarchy=parents.to_dict()),
    }
    for method in ("ols", "wls_struct", "wls_var", "mint_shrink"):
        runs[f"Frozen, MinT `{method}`"] = _with_mint(task, args.base, runs["Frozen"], ids, sums, method)
    for label, forecasts in runs.items():
        levels = forecasts.groupby(forecasts["unique_id"].map(depth))
        mase = [task.scaled_quantile_loss(part, (0.5,)) for _, part in levels]
        means = forecasts.pivot(index="unique_id", columns=["cutoff", "ds"], values="mean").loc[ids]
        gap = np.abs(sums @ means.loc[regions].to_numpy() / means.to_numpy() - 1).max()
        row = dict(zip(("Total", "States", "Regions", "Mean"), (*mase, np.mean(mase)), strict=True))
        yield label, {key: f"{each:.3f}" for key, each in row.items()} | {"Largest gap": f"{gap:.0e}"}


def _with_mint(
    task: Task, base: str, frozen: pd.DataFrame, ids: pd.Index, sums: np.ndarray, method: str
) -> pd.DataFrame:
    """Its residuals are those of the base's one-step forecasts, over up to 48 earlier quarters."""
    earlier = replace(task, horizon=1, step=1, windows=48).backtest(base, "none")
    parts = []
    for cutoff, part in frozen.groupby("cutoff"):
        past = earlier[earlier["ds"] <= cutoff].pivot(index="unique_id", columns="ds").loc[ids]
        means = part.pivot(index="unique_id", columns="ds", values="mean").loc[ids]
        means[:] = MinTrace(method).fit_predict(
            S=sums,
            y_hat=means.to_numpy(),
            y_insample=past["y"].to_numpy(),
            y_hat_insample=past["mean"].to_numpy(),
        )["mean"]
        reconciled = means.stack().loc[list(zip(part["unique_id"], part["ds"], strict=True))].to_numpy()
        parts.append(part.assign(**{"mean": reconciled, "0.5": reconciled}))
    return pd.concat(parts)


def day_ahead(args: argparse.Namespace) -> Rows:
    """Forecasts at 09:00 for the next day, over 28 days: from a live base and from its records."""
    for name in ("vic_elec_1H", "epf_1H"):
        task = load(name)
        last = task.df[task.df["ds"].dt.hour == 23].groupby("unique_id")["ds"].max()
        task = replace(task, df=task.df[task.df["ds"] <= task.df["unique_id"].map(last)], step=24, windows=28)
        longer = replace(task, horizon=38, windows=56).backtest(args.base, "none")
        recorded = longer[longer["ds"].dt.date > longer["cutoff"].dt.date]
        columns = ["unique_id", "ds", "cutoff", "mean", *DECILE_COLUMNS]
        for kind, base in (("live", args.base), ("recorded", recorded[columns])):
            found = task.backtest(base, lead_time=14, quantile_levels=DECILES)
            frozen = found[["unique_id", "ds"]].merge(recorded)
            gain = 100 * (1 - task.scaled_quantile_loss(found) / task.scaled_quantile_loss(frozen))
            difference = np.abs(found["base"].to_numpy() - frozen["mean"]).max() / found["y"].std()
            row = {"Issued at": str(set(found["cutoff"].dt.hour)), "Gain in loss": gain}
            yield f"{name}, {kind}", row | {"Largest difference": f"{difference:.0e}"}


def claims(first_seed: int, count: int) -> dict[str, int]:
    """Random walks under the last value, and noise under its true mean. Neither can be improved."""
    found = {"gains": 0, "intervals": 0, "claims": 0}
    for seed in range(first_seed, first_seed + count):
        random = np.random.default_rng(seed)
        series = random.choice([8, 30, 80])
        shared = random.choice([0, 0.3, 0.6, 0.9])
        noise = shared**0.5 * random.normal(size=120) + (1 - shared) ** 0.5 * random.normal(
            size=(series, 120)
        )
        values = (noise.cumsum(1) if seed % 2 else noise) * random.lognormal(size=(series, 1))
        wide = pd.DataFrame(values.T, pd.date_range("2010", periods=120, freq="MS"))
        carried = seed % 2
        predictor = TTAPredictor(lambda context, share=carried: share * context[:, -1:].expand(-1, 6, -1))
        result = backtest(predictor, wide, n_windows=int(random.choice([1, 2, 4, 12])))
        gain, low, _ = result.summary.loc["adapted", "gain":]
        found["gains"] += int(gain > 0)
        found["intervals"] += int(np.isfinite(low))
        found["claims"] += int(gain > 0 and "unlikely to be luck" in result.verdict)
    return found


def verdict(args: argparse.Namespace) -> Rows:
    """Of 200 simulated panels with nothing to gain: how many gain, have an interval, and claim a gain."""
    counts = pd.DataFrame([cell(claims, seed, 20) for seed in range(0, 200, 20)]).sum()
    yield "Panels", {name.title(): str(count) for name, count in counts.items()}


def main() -> None:
    parser = table_parser(__doc__, totals, hierarchy, day_ahead, verdict)
    parser.add_argument("--base", default="chronos-2")
    parser.add_argument("--validation", action="store_true", help="use the data that settings are chosen on")
    args = parser.parse_args()
    show(args.table(args))


if __name__ == "__main__":
    main()
