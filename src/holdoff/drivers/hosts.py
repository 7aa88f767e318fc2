"""The real surroundings of the engine, for each sort of driver."""

import functools
import random

from holdoff import clock, telemetry
from holdoff.engine.host import Host

_real = functools.partial(Host, now=clock.now, utc=clock.utc, draw=random.random, report=telemetry)

CALL = _real(has_caller=True)
QUEUE = _real(has_caller=False)
POLLER = _real(has_caller=False, queues=False)
