"""Each command as a function. Stages run in order, and finished ones are skipped."""
