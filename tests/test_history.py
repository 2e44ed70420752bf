import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tta_plugin.stream.history import History

row = st.tuples(st.integers(0, 1), st.integers(-30, 30), st.floats(-9, 9) | st.just(np.nan))


@given(st.lists(st.tuples(st.sampled_from([0, 5, 90, 490, 3000]), st.lists(row, min_size=1)), max_size=12))
def test_the_tape_reads_like_a_dict(writes):
    history, expected, now = History(100, 1, torch.device("cpu")), {}, 0
    history.state.grow(2)
    for jump, rows in writes:
        now += jump
        slot, offset, value = zip(*rows, strict=True)
        history.write(
            torch.tensor(slot), now + torch.tensor(offset), torch.tensor(value, dtype=torch.float64)
        )
        expected |= {(slot, now + offset): value for slot, offset, value in rows}
        for series in {slot for slot, _ in expected}:
            end = max(step for slot, step in expected if slot == series)
            slots, ends = torch.tensor([series]), torch.tensor([end])
            wanted = [expected.get((series, step), np.nan) for step in range(end - 99, end + 1)]
            np.testing.assert_array_equal(
                history.read(slots, ends, 100, history.oldest(slots, ends))[0], wanted
            )


def test_one_wild_value_does_not_set_the_scale():
    values = torch.tensor(np.random.default_rng(0).normal(size=100))
    values[7] = -9999
    history = History(100, 1, torch.device("cpu"))
    history.state.grow(1)
    history.write(torch.zeros(100, dtype=torch.long), torch.arange(100), values)
    history.rescale(torch.tensor([0]), torch.tensor([99]))
    assert history["scale"].item() == pytest.approx(1, abs=0.1)
