import io
import re
import subprocess
import sys
from base64 import b64decode
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

from tta_plugin import TTAPredictor
from tta_plugin.cli import main
from tta_plugin.data.columns import Columns
from tta_plugin.io.files import read_file

from .helpers import frame, waves, with_covariates

DF = frame(400 * waves(2, 340), ids=["007", "NA"]).round({"y": 2})
CLEAN = DF.to_csv(index=False)
NAIVE = ["--base", "seasonal-naive", "--horizon", "4"]


def dated(form):
    return DF.assign(ds=DF["ds"].dt.strftime(form)).to_csv(index=False)


def read(tmp_path, content, encoding="utf-8-sig", decimal=None, **arguments):
    """The file's ids, times and values as the predictor gets them."""
    path = tmp_path / "data.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    model = TTAPredictor("seasonal-naive", **arguments)
    found = model.read(read_file(path, Columns(), encoding, decimal))
    panel = found.panel
    times = found.grid.stamps(panel.step, panel.phase[panel.series], found.layout.zone)
    return pd.DataFrame(
        {"unique_id": np.array(found.ids, object)[panel.series], "ds": times, "y": panel.value}
    )


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        DF.to_csv(index=False, sep=";", decimal=","),
        DF.to_csv(index=False, sep="\t"),
        DF.to_csv(),
        "Sales report\nExported,2024-02-01\n,,\n" + CLEAN.replace("\n", "\n\n", 5) + ",,\n",
        "sep=;\n" + DF.to_csv(index=False, sep=";"),
        CLEAN.replace(",", " , ").replace("\n", ",,\n"),
        CLEAN.replace("unique_id,ds,y", "Unique Id,DS,Y"),
        DF.assign(y=DF["y"].map("{:,.2f}".format)).to_csv(index=False),
        DF.assign(y=DF["y"].map("${:,.2f}".format)).to_csv(index=False),
        *map(dated, ["%d.%m.%Y %H:%M", "%m/%d/%Y %I:%M %p", "%Y/%m/%d %H:%M", "%d %b %Y %H:%M", "%Y%m%d%H"]),
    ],
    ids=lambda content: repr(content[:45]),
)
def test_a_file_as_people_save_it_reads_as_the_clean_one(tmp_path, content):
    pd.testing.assert_frame_equal(read(tmp_path, content), DF)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("ds,y\n01/02/2024,1\n01/03/2024,2\n", "Row 2 has the date '01/02/2024', which may be"),
        ("ds,y\n13/02/2024,1\n14/02/2024,1\n02/15/2024,2\n", "Row 4 .* '02/15/2024'"),
        ("ds;y\n2024-01-01;1,234\n2024-01-02;2,500\n", "'1,234', in which the mark may"),
        (CLEAN + "007,2024-02-01,12 EUR\n", "Row 682 of column 'y' has '12 EUR'"),
        (CLEAN + "Total,,12\n", "Row 682 has no time"),
        (CLEAN + "007,2024-02-01,1,5\n", "do not match its header"),
        (CLEAN.partition("\n")[2], "has no header"),
        ("ds,y\n10:00,1\n11:00,2\n", "Row 2 of column 'ds'"),
        ("ds,a,a\n2024-01-01,1,2\n", "two columns named 'a'"),
        ("ds,y\n", "no rows"),
        ("ds,y\n45292,1\n45293,2\n", "date_format='excel' or"),
        (CLEAN.replace("NA", "na", 1), "name the series 'na' and 'NA'"),
        ("", "no table"),
        ('ds,y\n"2024-01-01,1\n2024-01-02,2\n', "quotation mark"),
        (CLEAN.replace("NA", "Köln").encode("cp1252"), "encoding="),
    ],
    ids=lambda content: repr(content[-20:]),
)
def test_what_is_ambiguous_or_broken_names_the_cause(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content)


def test_three_decimals_in_a_plain_file_are_decimals(tmp_path):
    assert read(tmp_path, "ds,y\n1,1.234\n2,12.500\n")["y"].tolist() == [1.234, 12.5]


def test_options_settle_an_ambiguous_file(tmp_path):
    content = "ds;y\n01/02/2024;1,234\n01/03/2024;2,500\n"
    found = read(tmp_path, content, decimal=",", date_format="%d/%m/%Y", timezone="Europe/Berlin")
    assert found["y"].tolist() == [1.234, 2.5]
    assert read(tmp_path, "ds,y\n45292.25,1\n", date_format="excel", freq="h")["ds"][0] == pd.Timestamp(
        "2024-01-01 06:00"
    )
    assert found["ds"].astype(str).tolist() == ["2024-02-01 00:00:00+01:00", "2024-03-01 00:00:00+01:00"]


def test_ticks_equal_the_python_interface(tmp_path, capsys):
    model, state = TTAPredictor("seasonal-naive", prediction_length=4), ["--state", str(tmp_path / "state")]
    for part, arguments in ((DF["ds"] < "2024-01-14", NAIVE), (DF["ds"] >= "2024-01-14", [])):
        DF[part].to_csv(tmp_path / "new.csv", index=False)
        assert main(["forecast", str(tmp_path / "new.csv"), *state, *arguments]) == 0
        out, err = capsys.readouterr()
        np.testing.assert_allclose(pd.read_csv(io.StringIO(out))["0.9"], model.predict_df(DF[part])["0.9"])
        assert re.fullmatch(r"2 (adapted|no gain yet)\n", err)
    assert main(["forecast", str(tmp_path / "new.csv"), *state, "--horizon", "5"]) == 1
    assert "--horizon = 4, but this predictor has 5" in capsys.readouterr().err


def test_names_stay_text_and_numbered_series_are_found_again(tmp_path):
    frame(waves(2, 40), ids=[1, 2]).to_parquet(tmp_path / "a.parquet")
    frame(waves(3, 41), ids=["1", "2", "=cmd|x"]).to_csv(tmp_path / "b.csv", index=False)
    for name in ("a.parquet", "b.csv"):
        arguments = [tmp_path / name, *NAIVE, "--state", tmp_path / "state", "-o", tmp_path / "out.csv"]
        assert main(["forecast", *map(str, arguments)]) == 0
    assert pd.read_csv(tmp_path / "out.csv")["unique_id"].unique().tolist() == ["1", "2", "'=cmd|x"]
    assert TTAPredictor.load(tmp_path / "state").ids == [1, 2, "=cmd|x"]


def test_future_covariates(tmp_path, pipeline, capsys):
    df = with_covariates(frame(waves(1, 60)))
    past, future = df[:-4], df[-4:][["unique_id", "ds", "price", "day"]]
    past.to_csv(tmp_path / "past.csv", index=False)
    future.to_csv(tmp_path / "future.csv", index=False)
    files = f"{tmp_path}/past.csv --future {tmp_path}/future.csv --state {tmp_path}/state"
    assert main(f"forecast {files} --base amazon/chronos-2 --horizon 4 --adapter none".split()) == 0
    expected = TTAPredictor(pipeline("chronos-2"), "none", prediction_length=4).predict_df(past, future)
    np.testing.assert_allclose(
        pd.read_csv(io.StringIO(capsys.readouterr().out))["mean"], expected["mean"], 1e-5
    )


def test_a_backtest_of_a_wide_file_with_its_report(tmp_path, capsys):
    DF.pivot(index="ds", columns="unique_id", values="y").rename_axis(None).to_csv(tmp_path / "wide.csv")
    outputs = ["--report", str(tmp_path / "report.html"), "-o", str(tmp_path / "all.parquet")]
    assert main(["backtest", str(tmp_path / "wide.csv"), *NAIVE, "--n-windows", "6", *outputs]) == 0
    assert "12 forecasts of 4 steps" in capsys.readouterr().out
    assert "<h1>Adapting" in (tmp_path / "report.html").read_text()
    assert len(pd.read_parquet(tmp_path / "all.parquet")) == 48


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.csv --base seasonal-naive", "No such file"),
        ("data.csv --horizon 4", "--base"),
        ("data.csv --base seasonal-naive", "pass --horizon"),
        ("data.csv --base seasonal-naive --horizon 4 --target-column sales", "Name it with --target-column"),
        ("data.csv --base seasonal-naive --horizon 4 --freq D", "or --duplicates mean"),
        ("data.csv --base seasonal-naive --horizon 4 -o data.csv", "would be overwritten"),
    ],
)
def test_an_error_is_one_line_and_a_status(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    Path("data.csv").write_text(CLEAN)
    assert main(["backtest", *arguments.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_help_loads_neither_torch_nor_pandas():
    script = "import sys, tta_plugin.cli as cli; cli.main(['forecast', '--help']); print(sorted(sys.modules))"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "--lead-time" in loaded
    assert not re.search("'(torch|pandas)'", loaded)


def test_the_cron_line_of_the_guide_run_twice_at_once(tmp_path):
    guide = (Path(__file__).parent.parent / "docs/production.md").read_text()
    command = re.search(r"^5 \* \* \* \* cd \S+ && (.*)$", guide, re.MULTILINE)[1]
    (tmp_path / ".venv").symlink_to(sys.prefix)
    DF[DF["ds"] < "2024-01-05"].to_csv(tmp_path / "latest.csv", index=False)
    jobs = [subprocess.Popen(command, shell=True, cwd=tmp_path, stderr=subprocess.PIPE) for _ in range(2)]
    for job in jobs:
        assert re.fullmatch(rb"2 [a-z ]+\n", job.communicate()[1])  # and no line of another library
        assert job.returncode == 0
    assert len(pd.read_csv(tmp_path / "forecast.csv")) == 2 * 24
    assert TTAPredictor.load(tmp_path / "state").report().statuses.sum() == 2


def test_it_reaches_what_python_has(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    df = pd.concat([DF, DF.groupby("ds", as_index=False)["y"].sum().assign(unique_id="all")])
    df.to_csv("data.csv", index=False)
    Path("parents.csv").write_text("id,parent\n007,all\nNA,all\nall,\n")
    flags = (
        "--adapter ridge --quantiles 0.05 0.95 --bounds 0 none --lead-time 2 --hierarchy parents.csv --totals"
    )
    assert (
        main(["forecast", "data.csv", *NAIVE, *flags.split(), "--state", "state", "-o", "out.parquet"]) == 0
    )
    arguments = {
        "quantile_levels": [0.05, 0.95],
        "bounds": (0, None),
        "hierarchy": {"007": "all", "NA": "all"},
    }
    model = TTAPredictor("seasonal-naive", "ridge", prediction_length=4, lead_time=2, **arguments)
    pd.testing.assert_frame_equal(pd.read_parquet("out.parquet"), model.predict_df(df, cumulative=True))

    flags = "--metric wape --compare ridge none --holidays 2024-01-01,2024-01-06 --n-windows 3"
    assert main(["backtest", "data.csv", *NAIVE, *flags.split()]) == 0
    assert re.search(r"gain in WAPE\n.*\nbase .*\nadapted .*\nridge .*\nnone ", capsys.readouterr().out)


def test_report_and_reset(tmp_path, capsys):
    model = TTAPredictor("seasonal-naive", "ridge", prediction_length=4)
    df = frame(waves(3, 340), ids=[1, 2, 3])
    for end in df["ds"].unique()[-40::4]:
        model.predict_df(df[df["ds"] <= end])
    model.save(tmp_path)
    assert main(["report", str(tmp_path), "--metric", "mae"]) == 0
    verdict = capsys.readouterr().out.splitlines()[0]
    assert verdict == model.report("mae").verdict
    assert verdict.startswith("The gain in the mean absolute error is +")

    assert main(["reset", str(tmp_path), "1", "9"]) == 1
    assert "Unknown series: ['9']" in capsys.readouterr().err
    assert main(["reset", str(tmp_path), "1", "3"]) == 0
    assert TTAPredictor.load(tmp_path).ids == [2]


@pytest.mark.parametrize(
    "arguments", ["", "forecast x.csv", "backtest x.csv --horizon four", "backtest x --hue"]
)
def test_a_mistyped_command_is_one_line(arguments, capsys):
    assert main(arguments.split()) == 2
    assert re.fullmatch(r"tta-plugin: .*\. See --help\.\n", capsys.readouterr().err)


def test_control_characters_in_names_break_no_row_and_no_picture(tmp_path):
    frame(waves(2, 60), ids=["a\rb", "c\x1b[2J"]).to_parquet(tmp_path / "in.parquet")
    outputs = ["-o", str(tmp_path / "out.csv"), "--report", str(tmp_path / "page.html")]
    assert main(["backtest", str(tmp_path / "in.parquet"), *NAIVE, "--adapter", "ridge", *outputs]) == 0
    assert pd.read_csv(tmp_path / "out.csv")["unique_id"].unique().tolist() == ["a\rb", "c\x1b[2J"]
    pictures = re.findall(r"base64,([\w+/=]+)", (tmp_path / "page.html").read_text())
    assert {ElementTree.fromstring(b64decode(each)).tag[-3:] for each in pictures} == {"svg"}
