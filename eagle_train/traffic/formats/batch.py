"""OpenAI and Anthropic batch files. Results are joined to their requests by `custom_id`."""

from eagle_train.traffic.bodies import from_body
from eagle_train.traffic.entry import Place, Row
from eagle_train.traffic.formats.base import Sink
from eagle_train.traffic.formats.exchange import ChainReader
from eagle_train.traffic.skips import Unusable
from eagle_train.traffic.values import nested


class Batch(ChainReader):
    name = "batch"
    signatures = tuple({"custom_id", name} for name in ("body", "response", "error", "params", "result"))

    def __init__(self, sink: Sink) -> None:
        super().__init__(sink)
        self._requests, self._results = sink.shelf(), sink.shelf()

    def read(self, row: Row, place: Place) -> None:
        if body := nested(row.get("body") or row.get("params")):
            if not (row.get("url") or "/completions").rstrip("/").endswith(("/completions", "/responses")):
                raise Unusable("not_chat")
            self._requests.put(str(row["custom_id"]), (body, place))
        else:
            result = nested(row.get("response") or row.get("result")) or {}
            self._results.put(str(row["custom_id"]), (result.get("body") or result.get("message"), place))

    def end(self) -> None:
        for key, (body, place) in self._requests.items():
            results = self._results.get(key, 2)
            # Two batches may use the same ids. Then no result can be trusted to be this request's.
            certain = len(results) == 1 and len(self._requests.get(key, 2)) == 1
            response = results[0][0] if certain else None
            with self.blaming(place):
                self.emit_chained(from_body(body, response), body, response, place)
        for key, (_, place) in self._results.items():
            if not self._requests.get(key, 1):
                self.sink.skip("missing_request", place)
        super().end()
