"""Gates whose counts are on a Valkey or Redis server, so that a whole fleet shares them."""
