from structlog.testing import capture_logs

from baton.config.settings import WorkerSettings
from baton.launch.children import Child
from tests.support.processes import wait_for


def test_a_worker_that_keeps_dying_is_restarted_ever_later():
    child = Child(["worker", "ar"], WorkerSettings(kind="ar"))

    def died(times):
        child.process.kill()
        child.process.wait()
        child.restart_when_due()
        return len(records) == times

    with capture_logs() as records:
        wait_for(lambda: died(3))
    child.stop()
    assert [record["restart_in"] for record in records] == [0.5, 1, 2]
    assert records[0]["cause"] == "worker ar exited with status -9"
