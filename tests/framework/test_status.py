import pickle

import pytest

from ortlite.framework.status import Error, StatusCode, invalid_argument, returns_status


@returns_status
def halve(number: int) -> int:
    if number < 0:
        raise MemoryError("no room")
    if number % 2:
        raise invalid_argument(f"{number} is odd")
    return number // 2


def test_a_success_holds_its_value():
    status = halve(6)
    assert (bool(status), status.is_ok(), status.value, str(status)) == (True, True, 3, "OK")


def test_reading_the_value_of_a_failure_raises_it():
    status = halve(7)
    assert not status
    assert str(status) == "INVALID_ARGUMENT: 7 is odd"
    with pytest.raises(Error, match="7 is odd") as caught:
        _ = status.value
    assert caught.value.status == status


def test_running_out_of_memory_is_a_status():
    assert halve(-2).code is StatusCode.OUT_OF_MEMORY


def test_a_bug_is_not_a_status():
    with pytest.raises(TypeError):
        halve(None)


def test_an_error_pickles():
    error = invalid_argument("no")
    assert pickle.loads(pickle.dumps(error)).status == error.status
