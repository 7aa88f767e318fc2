"""Gates whose counts are on a Valkey or Redis server, so that a whole fleet shares them."""

from holdoff.gates.shared.bucket import SharedTokenBucket
from holdoff.gates.shared.budgets import SharedGrpcBudget, SharedRetryBudget
from holdoff.gates.shared.gate import SharedGate

__all__ = ["SharedGate", "SharedGrpcBudget", "SharedRetryBudget", "SharedTokenBucket"]
