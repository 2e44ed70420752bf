import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

from .helpers import frame, waves

ROOT = Path(__file__).parent.parent


def python(*arguments, **options):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_demo(tmp_path):
    output = python(ROOT / "examples/demo.py", "--days", "28", cwd=tmp_path)
    assert re.search(r"MSE: frozen \d+, adapted \d+", output)
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")


def test_demo_rebuilds_the_hours_of_the_source(benchmark_data):
    from examples.demo import SENSORS, load_counts

    found = load_counts().pivot(index="ds", columns="unique_id", values="y")[SENSORS]
    expected = benchmark_data.read("auckland_pedestrians.parquet").set_index("date")
    np.testing.assert_array_equal(found, expected.loc[found.index, SENSORS])


@pytest.mark.slow
def test_the_wheel_runs_the_main_job_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "tta_plugin", source / "tta_plugin")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    python("-m", "build", "--wheel", source)
    python("-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", *source.glob("dist/*.whl"))
    frame(waves(2, 600)).pivot(index="ds", columns="unique_id", values="y").to_csv(tmp_path / "data.csv")
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    assert str(tmp_path) in python(
        "-c", "import tta_plugin.checks as module; print(module.__file__)", **outside
    )
    assert (tmp_path / "site/tta_plugin/diagnostics/report.html").exists()
    assert (tmp_path / "site/bin/tta-plugin").exists()
    assert "DBCM (both sides)" in python(ROOT / "examples/gluonts_backtest.py", "data.csv", **outside)


def test_the_readme_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    scope = {}
    exec(code, scope)
    assert len(scope["forecast"]) == 7
    assert scope["result"].metrics.loc["adapted", "mse"] < 0.5 * scope["result"].metrics.loc["base", "mse"]


@pytest.mark.slow
def test_the_adapter_in_the_docs_keeps_the_promises():
    code = re.search(
        r"```python\n(class .*?|import .*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL
    )[1]
    assert "check_adapter(" in code
    exec(code, {"__name__": "docs"})


def run_example(name, *arguments):
    """In this process, which has imported the libraries already."""
    with patch.object(sys, "argv", [name, *map(str, arguments)]):
        return runpy.run_path(str(ROOT / "examples" / name))


def test_chronos_2_with_covariates():
    assert run_example("chronos2_covariates.py")["result"].metrics["mse"].max() < 80  # 160 without the price


@pytest.mark.slow
def test_moirai(tmp_path, capsys):
    from .test_moirai import Moirai2Forecast, module

    module(Moirai2Forecast).save_pretrained(tmp_path / "model")
    frame(waves(2, 600)).pivot(index="ds", columns="unique_id", values="y").to_csv(tmp_path / "data.csv")
    run_example("moirai.py", tmp_path / "data.csv", tmp_path / "model")
    assert "DBCM (both sides)" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["neuralforecast_drift.py", "recorded_statsforecast.py"])
def test_nixtla(name, capsys):
    run_example(name)
    base, adapted = re.findall(r"^(?:base|adapted) +(\S+)", capsys.readouterr().out, re.MULTILINE)[:2]
    assert float(adapted) < 0.8 * float(base)


@pytest.mark.slow
def test_fev(tmp_path, capsys):
    frame(waves(2, 900)).set_axis(["id", "timestamp", "target"], axis=1).to_parquet(tmp_path / "data.parquet")
    run_example("fev_evaluation.py", tmp_path / "data.parquet")
    errors = dict(re.findall(r"^(none|blend) (\S+)", capsys.readouterr().out, re.MULTILINE))
    assert float(errors["blend"]) < float(errors["none"])


@pytest.mark.slow
def test_the_demand_tutorial(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = run_example("demand_planning.py")
    orders = found["orders"]
    assert orders["mean"]["All"] == pytest.approx(orders["mean"][["Blue line", "Loop"]].sum())
    assert (orders["0.9 of the total"].between(orders["mean"], orders["sum of daily 0.9"])).all()
    assert found["result"].summary["wape"].idxmin() == "adapted"
    assert (tmp_path / "demand.png").read_bytes().startswith(b"\x89PNG")


def test_the_day_ahead_tutorial(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = run_example("day_ahead.py")
    tomorrow = found["tomorrow"].merge(found["df"], on="ds")
    assert list(tomorrow["ds"].dt.strftime("%d %H")) == [f"04 {hour:02}" for hour in range(24)]
    errors = tomorrow[["base", "mean"]].sub(tomorrow["y"], axis=0).abs().mean()
    assert errors["mean"] < 0.5 * errors["base"]
    assert (tmp_path / "day_ahead.png").read_bytes().startswith(b"\x89PNG")
