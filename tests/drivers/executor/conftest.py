import pytest

from holdoff import RetryExecutor


@pytest.fixture
def new():
    """Makes executors. Whatever still waits in them when the test ends is cancelled."""
    made = []

    def new(*arguments, **options):
        made.append(RetryExecutor(*arguments, **options))
        return made[-1]

    yield new
    for executor in made:
        executor.shutdown(cancel_futures=True)
