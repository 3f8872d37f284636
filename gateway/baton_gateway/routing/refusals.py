"""Records which replicas have refused one request."""

from collections import Counter

import grpc

from baton.errors import StageFailure
from baton_gateway.routing.replicas import Replica

_PROXY_TRIES = 3  # each may reach another worker


class Refusals:
    def __init__(self) -> None:
        self.excluded: dict[Replica, StageFailure] = {}  # these are not asked again until after a pause
        self.strikes = Counter[Replica]()  # those with the most are asked last

    def add(self, failure: StageFailure, replica: Replica, caller: Replica) -> None:
        """Records a refusal. `caller` called `replica`; when it could not reach it, either may be at fault."""
        self.strikes.update({replica, caller} if failure.code == grpc.StatusCode.UNAVAILABLE else {replica})
        if not replica.is_proxy or self.strikes[replica] >= _PROXY_TRIES:
            self.excluded[replica] = failure
