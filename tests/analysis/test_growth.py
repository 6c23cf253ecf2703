import pytest

from lightning_prof.analysis.trends import growth_over_epochs, sparse_steady_growth, steady_growth

MB = 10**6


@pytest.mark.parametrize(
    ("megabytes", "growth"),
    [
        (lambda step: 2 * step, 2),
        (lambda step: 2 * step - 300 * (step > 130), 2),
        (lambda step: 50 * (step // 25), 2),
        (lambda step: 2 * min(step, 150), 0),
        (lambda step: 2 * min(step, 265), 0),
        (lambda step: 2 * (step % 30), 0),
        (lambda step: 2 * (step % 150), 0),
        (lambda step: 500 * (step > 140), 0),
        (lambda step: 500 * (1 - 0.98**step), 0),
        (lambda step: step / 1000, 0),
    ],
    ids=["leak", "and a collection", "each epoch", "cap", "late cap", "cleared", "once", "one jump", "warm-up", "tiny"],
)
def test_shapes_of_growth(megabytes, growth):
    assert steady_growth([(step, int(megabytes(step) * MB)) for step in range(300)]) == pytest.approx(growth * MB)


@pytest.mark.parametrize("apart", range(1, 6))
def test_a_leak_is_seen_wherever_the_last_readings_fall(apart):
    """The first steps are all read. How far apart the later readings are depends on the machine's speed."""
    for last in range(17, 80):
        steps = [*range(3, 17), *range(16 + apart, last, apart)]
        assert steady_growth([(step, 20 * MB * step) for step in steps]) == 20 * MB, steps


def test_a_buffer_that_has_filled_is_seen_from_a_single_late_reading():
    assert steady_growth([(step, 20 * MB * min(step, 16)) for step in (*range(3, 17), 18)]) == 0


@pytest.mark.parametrize(
    ("megabytes", "growth"),
    [((0, 90, 200), 10), ((0, 100), 0), ((0, 100, 120), 0), ((0, 100, 200, 200), 0), ((0, 5, 10), 0)],
    ids=["leak", "two epochs", "warm-up", "cap", "tiny"],
)
def test_growth_over_epochs(megabytes, growth):
    assert growth_over_epochs([(10 * epoch, each * MB) for epoch, each in enumerate(megabytes)]) == growth * MB


def test_too_few_readings_give_no_figure():
    assert steady_growth([(step, step * 100 * MB) for step in range(8)]) is None


@pytest.mark.parametrize(
    ("steps", "level", "expected"),
    [
        ((0, 5, 30, 50, 75, 100), lambda step: step * 10**6, 10**6),
        ((0, 5, 30, 50, 75, 100), lambda step: min(step, 50) * 10**6, 0),
        ((0, 1, 2, 3, 4, 100), lambda step: (step > 50) * 10**8, None),
        ((0, 30, 60, 90), lambda step: step * 10**6, None),
    ],
)
def test_sparse_readings(steps, level, expected):
    assert sparse_steady_growth([(step, level(step)) for step in steps]) == expected
