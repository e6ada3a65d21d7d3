"""Read a team's logs as requests for the target to answer."""

from eagle_train.traffic.traffic import Traffic, open_traffic

__all__ = ["Traffic", "open_traffic"]
