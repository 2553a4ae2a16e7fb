from tests.support.devices import device, traffic  # noqa: F401
