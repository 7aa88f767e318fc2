import os

import pytest


@pytest.fixture(autouse=True)
def no_credentials_from_outside(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("OPENAI_", "ANTHROPIC_", "GOOGLE_", "GEMINI_", "AZURE_", "STRIPE_", "PG")):
            monkeypatch.delenv(name)
