"""The public API is promised for good: changing a line of public_api.txt breaks programs."""

import importlib
import pkgutil
import re
import subprocess
import sys

import ortlite
from tests.support.public_api import MODULES, PAGE, PIN, pinned_lines, public_api

ADVICE = "if this is deliberate, run `python -m tests.support.public_api`"


def test_names_and_signatures_are_as_pinned():
    assert pinned_lines(public_api()) == PIN.read_text("utf-8").splitlines(), ADVICE


def test_the_manual_lists_exactly_the_pinned_api():
    listed = []
    for section in PAGE.read_text("utf-8").split("\n## ")[1:]:
        module = section.partition("\n")[0]
        first_cells = "".join(re.findall(r"^\|([^|]*)", section, re.MULTILINE))
        listed += [f"{module}.{name}" for name in re.findall("`(.*?)`", first_cells)]
    assert sorted(listed) == sorted(PIN.read_text("utf-8").splitlines()), ADVICE


def test_no_other_package_offers_names():
    names = [module.name for module in pkgutil.iter_modules(ortlite.__path__, "ortlite.")]
    modules = [importlib.import_module(name) for name in names if name != "ortlite.__main__"]
    offering = {module.__name__ for module in modules if getattr(module, "__all__", None)}
    assert offering == set(MODULES) - {"ortlite"}


def test_a_public_module_needs_no_import_of_its_own():
    script = (
        "import sys, ortlite; assert 'ortlite.ops' not in sys.modules; "
        "assert ortlite.ops.round(2.5) == 3 and ortlite.backend.supports_device('CPU'); "
        "assert not hasattr(ortlite, 'opps')"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
