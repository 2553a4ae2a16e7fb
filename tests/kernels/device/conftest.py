from tests.support.devices import device  # noqa: F401
