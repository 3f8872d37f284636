import pickle

import grpc

from baton import BatonError
from tests.support import surface
from tests.support.processes import baton


def test_no_promised_name_has_gone():
    assert surface.lost() == []


def test_an_error_crosses_processes_whole():
    error = pickle.loads(pickle.dumps(BatonError(grpc.StatusCode.UNAVAILABLE, "later", "model", 2.5)))
    assert (error.code, str(error), error.field, error.retry_after) == (
        grpc.StatusCode.UNAVAILABLE,
        "later",
        "model",
        2.5,
    )


def test_the_version():
    assert baton("--version").stdout.startswith("baton 0.")
