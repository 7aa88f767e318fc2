"""Masking the worst texts. A server chooses what is masked, so no text may take more than linear time."""

import time

from benchmarks.measuring import Ratio
from holdoff.core.masking import masked

PIECES = ["?", "&", "=", ":", "://", "@", "/", " ", "'", '"', "{", "\\", ".", "a", "1", "a" * 16, "pwd", "cookie"]
UNITS = [first + second for first in PIECES for second in ["", "a", ":", "@", "=", "a:"]]
UNITS += ["a://b:", "a:b@", "pwd={", "pwd='", "cookie':'\\", "header value '\\", "[parameters: "]
SHORT, LONG = 2_000, 20_000


def slowest(length):
    """Microseconds for each character of the worst text, which repeats a piece that a search could begin at."""
    texts = (
        f"{lead}{unit * (length // len(unit))}/ ?=@':" for unit in UNITS for lead in ("", "x://", "x://u:", "pwd=")
    )
    return max(min(seconds(text), seconds(text)) for text in texts) * 1e6 / length


def seconds(text):
    began = time.process_time()
    masked(text)
    return time.process_time() - began


def measure():
    short, long = slowest(SHORT), slowest(LONG)
    costs = {f"{SHORT:,} characters": short, f"{LONG:,} characters": long}
    return {"masking a character": costs}, [Ratio(f"masking a character of {LONG:,}", f"of {SHORT:,}", long / short, 2)]
