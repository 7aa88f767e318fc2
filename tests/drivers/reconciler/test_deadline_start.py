from holdoff import Deadline, TokenBucket
from tests.drivers.reconciler.rig import Rig
from tests.support import policy


def test_a_keys_deadline_runs_from_its_first_attempt_however_long_a_gate_held_it(clock):
    bucket = TokenBucket("1/min")
    assert bucket.try_acquire()
    rig = Rig(clock, policy(bucket, Deadline(5)))
    rig.reconcile()
    rig.reconcile(after=60)
    assert (rig.launcher.times, rig.fail().decision.action) == ([60], "retry")
