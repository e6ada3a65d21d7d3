"""vLLM and SGLang: their command lines, and what each would make of a head."""
