import importlib
import re
import sys

import pytest


@pytest.mark.parametrize("system", ["flyte", "monarch"])
def test_an_adapter_without_its_system_gives_the_install_command(monkeypatch, system):
    monkeypatch.setitem(sys.modules, system, None)
    with pytest.raises(ModuleNotFoundError, match=re.escape(f'pip install ".[{system}]"')):
        importlib.import_module(f"holdoff.adapters.{system}")
