"""The teacher behind vLLM servers."""
