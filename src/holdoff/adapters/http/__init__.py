"""What the adapters of all HTTP clients share. It imports no client."""

__all__: list[str] = []
