import pytest

import ortlite
from tests.support.operator_cases import case, check_against_ort, floats, ints


@pytest.mark.parametrize(
    "each",
    [
        case("STFT", floats(2, 40, 1), ints(6), floats(16), ints(16), tolerance=1e-4),
        case("STFT", floats(2, 40, 1), ints(8), None, ints(15), onesided=0, tolerance=1e-4),
        case("STFT", floats(1, 41, 2), ints(5), None, ints(8), onesided=0, tolerance=1e-4),
        case("STFT", floats(2, 43), ints(5), floats(20), ints(20), tolerance=1e-4),
    ],
    ids=["window", "two-sided", "complex", "no last axis"],
)
def test_stft(each):
    check_against_ort(each)


@pytest.mark.parametrize(
    ("each", "fault"),
    [
        (case("STFT", floats(1, 9, 3), ints(2), floats(4)), "the signal must be"),
        (case("STFT", floats(1, 9, 2), ints(2), floats(4)), "onesided"),
        (case("STFT", floats(1, 9, 1), ints(2), floats(4), ints(5)), "the window must be"),
        (case("STFT", floats(1, 9, 1), ints(0), floats(4)), "steps of 0"),
        (case("STFT", floats(1, 9, 1), ints(2), floats(10)), "frames of 10"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_operands(each, fault):
    with pytest.raises(ortlite.Error, match=fault):
        each.run()
