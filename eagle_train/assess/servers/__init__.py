"""Servers that speculate: which serves what, their counts beside our prediction, and their speed."""
