"""The stages of `refresh`. The run is a pool of replies and states, and each generation a run that trains on it."""
