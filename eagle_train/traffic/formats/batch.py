"""OpenAI and Anthropic batch files. Results are joined to their requests by `custom_id`."""

from eagle_train.traffic.entry import Place, Row
from eagle_train.traffic.formats.base import Sink
from eagle_train.traffic.formats.calls import PREFILLS, CallReader
from eagle_train.traffic.skips import Unusable
from eagle_train.traffic.times import dated
from eagle_train.traffic.values import nested

_GENERATING = "/completions", "/responses", "/messages"


class Batch(CallReader):
    name = "batch"
    signatures = tuple({"custom_id", name} for name in ("body", "response", "error", "params", "result"))

    def __init__(self, sink: Sink) -> None:
        super().__init__(sink)
        self._requests, self._results = sink.shelf(), sink.shelf()

    def read(self, row: Row, place: Place) -> None:
        if body := nested(row.get("body") or row.get("params")):
            if not (row.get("url") or "/completions").rstrip("/").endswith(_GENERATING):
                raise Unusable("not_chat")
            self._requests.put(str(row["custom_id"]), (PREFILLS | body if "params" in row else body, place))
        else:
            result = nested(row.get("response") or row.get("result")) or {}
            self._results.put(
                str(row["custom_id"]), (result.get("body") or result.get("message"), dated(place, result))
            )

    def end(self) -> None:
        for key, requests in self._requests.groups():
            results = self._results.pop(key)
            # Two batches may use the same ids. Then no result can be trusted to be this request's.
            response, answered = results[0] if len(results) == len(requests) == 1 else (None, None)
            for body, place in requests:
                with self.blaming(place):
                    body, time = (
                        {"add_generation_prompt": True} | body,
                        place.time or (answered and answered.time),
                    )
                    self.emit_call(body, response, place, raw=True, time=time)
        for _, results in self._results.groups():
            for _, place in results:
                self.sink.skip("missing_request", place)
        super().end()
