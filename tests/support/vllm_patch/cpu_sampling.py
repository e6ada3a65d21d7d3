"""Mends a fault in vLLM 0.32's CPU backend, so that speculation can be tested above temperature 0.

That backend spreads each request's temperature, top-k and top-p over its drafts in an int64 copy that it then
drops, so the rejection sampler reads uninitialised memory. Put this folder on the server's PYTHONPATH, and pass
`--worker-extension-cls cpu_sampling.Mended`.
"""

from vllm.v1.sample import rejection_sampler


def spread(values, ends, count, replace_from=0, replace_to=0):
    lengths = ends.diff(prepend=ends.new_zeros(1))
    return values.masked_fill(values == replace_from, replace_to).repeat_interleave(
        lengths, output_size=count
    )


rejection_sampler.expand_batch_to_tokens = spread


class Mended:
    """vLLM imports this module in each worker in order to find it."""
