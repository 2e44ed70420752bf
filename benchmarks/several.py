"""Chronos-2, Chronos-Bolt small, AutoETS and NHITS on the suite: together, against each alone."""

import argparse
from typing import Any

from statsforecast.models import AutoETS

from tta_plugin.backbones import as_backbone

from . import bases, nhits
from .cache import FOLDER, Cached, cell
from .common import Rows, table_parser
from .suite import as_gains, run_on_tasks
from .tasks import DECILE_COLUMNS, Task, load

LONGEST_ETS_SEASON = 24
"""AutoETS is run with no season where the task's is longer, as AutoGluon runs it."""


def four_bases(task: Task, validation: bool) -> dict[str, Any]:
    season = task.mase_season if task.mase_season <= LONGEST_ETS_SEASON else 1
    folder = FOLDER / "nhits" / f"{task.name}{'-validation' * validation}"
    if not folder.exists():
        nhits.fitted(task, task.cutoffs()[0]).save(str(folder))
    return {
        "Chronos-2": bases.pretrained("chronos-2", bfloat16=True),
        "Bolt small": bases.pretrained("chronos-bolt-small"),
        "AutoETS": Cached(as_backbone(AutoETS(season)), f"autoets-{season}"),
        "NHITS": as_backbone(str(folder)),
    }


def alone(name: str, validation: bool) -> dict[str, float]:
    """The loss of each base adapted alone, and of the average of their frozen quantiles."""
    task = load(name, validation)
    losses = {}
    frozen = []
    for label, base in four_bases(task, validation).items():
        losses[label] = task.scaled_quantile_loss(task.backtest(base))
        frozen.append(task.backtest(base, "none"))
    average = sum(each[DECILE_COLUMNS] for each in frozen) / len(frozen)
    return losses | {"average": task.scaled_quantile_loss(frozen[0].assign(**average))}


def together(name: str, order: str, validation: bool) -> dict[str, float]:
    task = load(name, validation)
    found = four_bases(task, validation)
    choices = {
        "given": found,
        "reversed": dict(reversed(found.items())),
        "useless": {"Chronos-2": found["Chronos-2"], "zeros": lambda context: 0 * context[:, : task.horizon]},
    }
    return task.scores(task.backtest(choices[order]))


def gains(args: argparse.Namespace) -> Rows:
    """Gains in scaled quantile loss of all four adapted together, over each adapted alone."""

    def ratios(name: str) -> dict[str, float | str]:
        rivals = cell(alone, name, args.validation)
        average = rivals.pop("average")
        rivals |= {"The task's best": min(rivals.values()), "Frozen average": average}
        loss = cell(together, name, "given", args.validation)["loss"]
        return {"Loss": f"{loss:.4f}"} | {label: loss / each for label, each in rivals.items()}

    return as_gains(args, ratios)


def control(args: argparse.Namespace) -> Rows:
    """Gains over adapted Chronos-2: of the four in reverse order, and of Chronos-2 with a useless base."""

    def ratios(name: str) -> dict[str, float | str]:
        strongest = cell(alone, name, args.validation)["Chronos-2"]
        orders = {"NHITS first": "reversed", "With zeros": "useless"}
        return {
            label: cell(together, name, order, args.validation)["loss"] / strongest
            for label, order in orders.items()
        }

    return as_gains(args, ratios)


if __name__ == "__main__":
    run_on_tasks(table_parser(__doc__, gains, control))
