"""The commands, as typer sees them. What they do loads torch, so it is imported only after parsing."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from .options import Base, Job, Metric, State, option

app = typer.Typer(
    help="Makes a frozen forecaster better while it runs.",
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def takes_a_job(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer the fields of ``Job`` in place of the command's first parameter."""
    shared = inspect.signature(Job).parameters
    own = list(inspect.signature(command).parameters.values())[1:]

    def run(**given: Any) -> None:
        command(Job(**{name: given.pop(name) for name in shared}), **given)

    run.__signature__ = inspect.Signature([*own, *shared.values()])  # type: ignore[attr-defined]
    run.__name__, run.__doc__ = command.__name__, command.__doc__
    return run


@app.command()
@takes_a_job
def backtest(
    job: Job,
    *,
    n_windows: Annotated[
        int | None, option("N", "For each series. By default the last fifth.", "--n-windows", "--windows")
    ] = None,
    start: Annotated[str | None, option("TIME", "The first time to forecast, such as 2024-06-01.")] = None,
    step: Annotated[int | None, option("N", "Between cutoffs. By default the horizon.")] = None,
    compare: Annotated[list[str] | None, option("NAME...", "Further adapters to run.")] = None,
    metric: Metric = "mse",
    report: Annotated[Path | None, option("FILE", "Write an HTML report.")] = None,
) -> None:
    """Compare frozen and adapted errors on the end of a file."""
    from . import commands

    options = {
        "n_windows": n_windows,
        "start": start,
        "step": step,
        "compare": compare or (),
        "metric": metric,
    }
    commands.backtest(job, report, options)


@app.command()
@takes_a_job
def forecast(
    job: Job,
    *,
    state: Annotated[Path, option("DIR", "Made on the first tick. It remembers the arguments.")],
    on_base_change: Annotated[Literal["error", "keep_history"], option(None, "After retraining.")] = "error",
    cumulative: Annotated[bool, option(None, "Forecast running totals.", "--cumulative", "--totals")] = False,
    samples: Annotated[int | None, option("N", "Give so many paths.", "--samples", "--num-samples")] = None,
    explain: Annotated[bool, option(None, "Add what moved each forecast.", "--explain")] = False,
) -> None:
    """Load the state, learn from new rows, forecast and save."""
    from . import commands

    paths = {} if samples is None else {"output": "samples", "num_samples": samples}
    commands.forecast(job, state, on_base_change, {"cumulative": cumulative, "explain": explain, **paths})


@app.command()
def report(state: State, metric: Metric = "mse", base: Base = None) -> None:
    """Show whether adapting still helps."""
    from . import commands

    commands.report(state, metric, base)


@app.command()
def reset(
    state: State,
    ids: Annotated[list[str], typer.Argument(metavar="ID...", help="Join the parts of an id with commas.")],
    base: Base = None,
) -> None:
    """Forget some series."""
    from . import commands

    commands.reset(state, ids, base)
