import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tta_plugin.state import transaction
from tta_plugin.stream.buffer import SeriesBuffer
from tta_plugin.stream.scaling import Scales

CPU = torch.device("cpu")
row = st.tuples(st.integers(0, 2), st.integers(-30, 30), st.floats(-9, 9) | st.just(np.nan))
write = st.tuples(st.sampled_from([0, 5, 20, 90, 490, 3000]), st.lists(row, min_size=1), st.booleans())


@given(st.lists(write, max_size=16))
def test_the_buffer_reads_like_a_dict_through_moves_rollbacks_and_exports(writes):
    history = SeriesBuffer(100, CPU)
    history.grow(300)
    history.write(
        torch.arange(3, 300).repeat(2), torch.tensor([0, 99]).repeat_interleave(297), torch.ones(594).double()
    )
    expected = {}
    now = 0
    for jump, rows, commit in writes:
        now += jump
        slot, offset, value = zip(*rows, strict=True)
        with transaction([history], commit):
            history.write(
                torch.tensor(slot), now + torch.tensor(offset), torch.tensor(value, dtype=torch.float64)
            )
        if commit:
            expected |= {(slot, now + offset): value for slot, offset, value in rows}
        if jump == 90:
            history.restore(history.export())
        for series in {slot for slot, _ in expected}:
            end = max(step for slot, step in expected if slot == series)
            slots = torch.tensor([series])
            ends = torch.tensor([end])
            wanted = [expected.get((series, step), np.nan) for step in range(end - 99, end + 1)]
            np.testing.assert_array_equal(
                history.read(slots, ends, 100, history.oldest(slots, ends))[0], wanted
            )


def test_one_wild_value_does_not_set_the_scale():
    values = torch.tensor(np.random.default_rng(0).normal(size=100))
    values[7] = -9999
    history = SeriesBuffer(100, CPU)
    scales = Scales(history, 1, False, CPU)
    history.grow(1)
    scales.grow(1)
    history.write(torch.zeros(100, dtype=torch.long), torch.arange(100), values)
    scales.update(torch.tensor([0]), torch.tensor([99]))
    assert scales["scale"].item() == pytest.approx(1, abs=0.1)
