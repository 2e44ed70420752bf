import numpy as np
import pandas as pd
import pytest
import torch

from tta_plugin import RACE, RAF, Gate, TTAPredictor, backtest
from tta_plugin.adapters.retrieval import library, race_gate
from tta_plugin.adapters.retrieval.race_evidence import FEATURES, Neighbours, consensus, screen

from .helpers import PUBLISHED, frame, last_value, predictor, waves

L, H = 48, 8
PAST = waves(3, 300)
LIBRARY = frame(PAST, ids=["x", "y", "z"], start="2020-01-01")
QUERY = frame(7 * waves(1, 100, seed=3), ids=["new"])


def fitted(adapter, data=LIBRARY, **options):
    return predictor(adapter, **PUBLISHED | options).fit(data)


def by_hand(neighbours=60, limit=3.0, with_forecast=True, clip=None):
    """The method's seven steps, for the last-value base, in NumPy."""

    def describe(context):
        key = np.append(context, [context[-1]] * H * with_forecast) - context.mean()
        return key / np.linalg.norm(key), np.abs(context).mean()

    key, size = describe(QUERY["y"].to_numpy()[-L:])
    records = []
    for values in PAST:
        for end in range(L, len(values) - H + 1):
            other, other_size = describe(values[end - L : end])
            ratio = size / other_size if clip is None else np.clip(size / other_size, 1 / clip, clip)
            records.append(
                (np.linalg.norm(key - other), (values[end : end + H] - values[end - 1]) / size * ratio)
            )
    aligned = np.array(
        [residual for _, residual in sorted(records, key=lambda record: record[0])[:neighbours]]
    )
    departures = aligned - aligned.mean(0)
    level, roughness = (
        (u - np.median(u)) / (1.4826 * np.median(np.abs(u - np.median(u))))
        for u in (departures.mean(1), departures.std(1))
    )
    kept = (np.abs(level) <= limit) & (roughness <= limit)
    return QUERY["y"].iloc[-1] + size * aligned[kept].mean(0)


@pytest.mark.parametrize(
    ("options", "reference"),
    [
        ({}, {}),
        ({"screen": 1.0}, {"limit": 1.0}),
        ({"screen": None, "forecast_in_key": False}, {"limit": np.inf, "with_forecast": False}),
        ({"clip_ratio": 4.0}, {"clip": 4.0}),
        ({"neighbours": None, "screen": None}, {"neighbours": 9999, "limit": np.inf}),
    ],
)
def test_a_new_series_gets_the_consensus_of_the_library(options, reference):
    table = fitted(RACE(gate=False, **options)).predict_df(QUERY)
    np.testing.assert_allclose(table["mean"], by_hand(**reference), rtol=1e-4)
    np.testing.assert_allclose(table["0.1"], table["mean"])


def test_the_neighbours_make_the_correction():
    model = fitted("race-tf")
    table = model.predict_df(QUERY)
    found = model.neighbours("new")
    assert len(found) == 60
    assert set(found["neighbour"]) <= {"x", "y", "z"}
    assert found["distance"].is_monotonic_increasing
    assert found["neighbour_cutoff"].between("2020-01-02", "2020-01-14").all()
    assert found[found["kept"]]["correction"].mean() == pytest.approx(
        (table["mean"] - table["base"]).mean(), 1e-4
    )


@pytest.mark.parametrize(
    ("rule", "start", "ends_by_the_cutoff"),
    [
        ("shared clock", "2024-01-01", True),
        ("shared clock", "2025-01-01", False),
        ("own series", "2024-01-01", False),
        ("always", "2024-01-01", True),
    ],
)
def test_which_records_of_other_series_are_legal(rule, start, ends_by_the_cutoff):
    model = fitted(RACE(gate=False, time_rule=rule), frame(PAST, start=start))
    model.predict_df(QUERY)
    latest_end = model.neighbours()["neighbour_cutoff"].groupby(model.neighbours()["series"]).max()["new"]
    assert (latest_end + pd.Timedelta(hours=H) <= QUERY["ds"].iloc[-1]) == ends_by_the_cutoff


def test_a_series_that_is_reset_cannot_retrieve_its_own_future():
    model = fitted(RACE(gate=False, time_rule="own series"), QUERY).reset("new")
    model.predict_df(QUERY[:70])
    assert model.neighbours()["neighbour_cutoff"].max() == QUERY["ds"][69 - H]


def test_blocked_search_is_exact(monkeypatch):
    monkeypatch.setattr(library, "QUERIES_PER_BLOCK", 16)
    monkeypatch.setattr(library, "RECORDS_PER_BLOCK", 64)
    generator = torch.Generator().manual_seed(0)
    queries, records = torch.randn(40, 5, generator=generator), torch.randn(3000, 5, generator=generator)
    allowed = torch.rand(40, 3000, generator=generator) < torch.linspace(0, 1, 40)[:, None]
    scores, found = library.nearest(queries, records, 7, lambda query, record: allowed[query, record])
    expected = (queries @ records.T).masked_fill(~allowed, -torch.inf).topk(7)
    torch.testing.assert_close(scores, expected.values)
    assert torch.equal(found[1:], expected.indices[1:])


def test_screening_and_features_of_a_worked_case():
    nan = torch.nan
    aligned = torch.tensor([[[1.0, 1, nan], [2, 2, nan], [3, 3, nan], [90, 90, 5]]])
    kept = screen(aligned, 3.0)
    assert kept.tolist() == [[True, True, True, False]]
    assert consensus(aligned, kept).tolist() == [[2, 2, 5]]
    shape, distance = torch.tensor([[1.0, 3, 1, 3]]), torch.tensor([[0.0, 1, 3, 3]])
    features = Neighbours(
        kept, distance, aligned, kept, torch.tensor([[2.0, 2, 5]]), None, shape, 2 * shape
    ).features()
    deviation, likeness = (2 / 3) ** 0.5, np.array([1, 0.5, 0.25])
    expected = [3, 0.75, 2, deviation, 2, deviation, 2, (14 / 3) ** 0.5, 0, 0, 1]
    expected += [likeness.mean(), likeness.std(), 0.25, 1, 0.3, 0.5, 0.9, 2 / 7, 1, 2, 2, 4, 3, 2**0.5, 5]
    expected += [1, (8 / 33) ** 0.5, deviation, 3 / deviation]
    np.testing.assert_allclose(features[0], expected, atol=1e-5)


def test_the_gate_learns_where_a_correction_helps():
    features = np.random.default_rng(0).normal(size=(600, FEATURES)).astype("float32")
    gate = race_gate.train(features, np.sign(features[:, 4]), np.arange(600), H)
    assert (gate.accepts(torch.tensor(features)).numpy() == (features[:, 4] > 0)).mean() > 0.98
    assert not race_gate.train(features, -np.ones(600), np.arange(600), H).accepts(torch.zeros(2, 30)).any()


def test_a_cautious_gate_rejects_only_clear_losses():
    random = np.random.default_rng(0)
    features = random.normal(size=(600, FEATURES)).astype("float32")
    for gain, share in ((random.normal(-0.05, size=600), 1.0), (np.sign(features[:, 4]), 0.5)):
        gate = race_gate.train(features, gain, np.arange(600), H, race_gate.CAUTION)
        assert gate.accepts(torch.tensor(features)).float().mean() == pytest.approx(share, abs=0.05)


def test_a_gate_is_saved_and_serves_another_base(tmp_path):
    with pytest.raises(ValueError, match="no gate yet"):
        _ = fitted(RACE(least_evidence=5000)).gate
    fitted(RACE(least_evidence=200)).gate.save(tmp_path / "gate.json")
    gate = Gate.load(tmp_path / "gate.json")
    model = fitted(RACE(gate=gate), base="seasonal-naive")
    model.save(tmp_path / "state")
    (tmp_path / "gate.json").unlink()
    assert TTAPredictor.load(tmp_path / "state").gate == gate
    rejected = fitted(RACE(gate=Gate("", race_gate.REJECT_ALL))).predict_df(QUERY)
    np.testing.assert_allclose(rejected["mean"], rejected["base"])


def test_with_all_defaults_it_helps_a_new_series_at_once():
    result = backtest(predictor("race").fit(LIBRARY), QUERY, n_windows=1)
    assert result.metrics["mse"]["adapted"] < 0.3 * result.metrics["mse"]["base"]


def test_raf_shows_the_base_the_nearest_segment_before_the_context():
    shown = []

    def base(context):
        shown.append(context[-1, :, 0].numpy().copy())
        return last_value(context)

    fitted(RAF(), base=base).predict_df(QUERY)
    length = (L - H) // 2
    query = QUERY["y"].to_numpy()[-length:]

    def standard(values):
        return (values - values.mean(-1, keepdims=True)) / values.std(-1, keepdims=True)

    segments = np.lib.stride_tricks.sliding_window_view(PAST, length + H, axis=1).reshape(-1, length + H)
    segment = standard(
        segments[np.linalg.norm(standard(segments[:, :length]) - standard(query), axis=1).argmin()]
    )
    joined = np.append(segment - segment[-1] + standard(query)[0], standard(query))
    np.testing.assert_allclose(shown[-1], joined * query.std() + query.mean(), rtol=1e-4)


def test_raf_says_when_the_base_has_no_room(pipeline):
    with pytest.warns(UserWarning, match="RAF .off"):
        predictor("raf", context_length=12).predict_df(QUERY)
    table = fitted("raf", base=pipeline("chronos-bolt-tiny"), prediction_length=24).predict_df(QUERY)
    actual = 7 * waves(1, 124, seed=3)[0, -24:]
    assert (table["mean"] - actual).abs().mean() < (table["base"] - actual).abs().mean()
