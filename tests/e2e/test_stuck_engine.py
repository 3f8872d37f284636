import sys
from concurrent.futures import ThreadPoolExecutor

from baton import Client
from tests.support.cases import raises
from tests.support.processes import baton, running, serving, started, wait_for, wait_for_replicas


def test_a_stuck_engine_fails_its_liveness_check_and_a_long_step_does_not(tmp_path):
    (fault := tmp_path / "fault").write_text("0")
    command = [sys.executable, "-m", "tests.support.faulty", "worker", "dit", "--own-prefix", "--port=0"]
    flags = ["--pipeline=hunyuan_image3_dit", "--worker-timeout=1.5", "--retries=0"]
    with (
        started(*command, "--stuck-seconds=2.5", env={"BATON_TEST_FAULT": str(fault)}) as worker,
        running("gateway", *flags, f"--worker=dit={worker.address}") as gateway,
        Client(gateway.address) as client,
        ThreadPoolExecutor() as threads,
    ):
        worker.wait_for_record("model loaded")
        wait_for_replicas(client, 1)
        events = client.stream("a cat", steps=20)
        next(events)
        fault.write_text("1")  # for each layer, so a step outlasts both limits
        next(events), next(events)
        fault.write_text("0")
        assert list(events)[-1].images
        assert not worker.records("engine stuck")

        fault.write_text("inf")
        request = threads.submit(client.generate, "a cat")
        wait_for(lambda: not serving(worker.address, "liveness"))
        with raises("UNAVAILABLE", "sent nothing"):
            request.result()
        assert worker.process.wait(30) == 1
        assert "engine was stuck" in worker.log.read_text()
        assert baton("health", "--target", gateway.address, "--liveness").returncode == 0
        assert "not ready" in baton("health", "--target", gateway.address).stderr
