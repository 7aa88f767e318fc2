"""What goes on around an attempt, for every driver and for the simulator. Nothing here waits or does I/O.

`execution` is the life of one key's work, and `admission` is one attempt's way through the gates. `scheduler` holds
a pool's items while they wait, and `race` a hedged attempt's sends. A driver gives them a `host`, and
does what they ask.
"""
