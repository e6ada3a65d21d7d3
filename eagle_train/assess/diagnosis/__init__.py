"""Why acceptance is low: by experiment on a head, or from a server's metrics."""
