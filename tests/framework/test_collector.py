"""The cycle collector ends up as it was found."""

import gc
import os
import sys

import pytest

import ortlite
from ortlite.framework.collector import collector_paused


def test_pauses_may_end_in_any_order():
    first, second = collector_paused(), collector_paused()
    first.__enter__(), second.__enter__()
    assert not gc.isenabled()
    first.__exit__(None, None, None), second.__exit__(None, None, None)
    assert gc.isenabled()


@pytest.mark.parametrize("is_on", [True, False])
def test_a_failed_load_leaves_it_alone(is_on):
    gc.enable() if is_on else gc.disable()
    try:
        with pytest.raises(ortlite.Error):
            ortlite.InferenceSession(b"no model")
        assert gc.isenabled() == is_on
    finally:
        gc.enable()


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_child_that_is_forked_in_a_pause_collects():
    with collector_paused():
        if not (child := os.fork()):
            os._exit(7 if gc.isenabled() else 1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
