"""Mends two faults in vLLM 0.32's CPU backend, so that speculation can be tested above temperature 0.

That backend spreads each request's temperature, top-k and top-p over its drafts in an int64 copy that it then
drops, so the rejection sampler reads uninitialised memory. And it dies when a request with a seed is prefilled in
chunks, as it rewinds the generator in a way that only CUDA's has. Put this folder on the server's PYTHONPATH, and pass
`--worker-extension-cls cpu_sampling.Mended`.
"""

from vllm.v1.sample import rejection_sampler
from vllm.v1.worker.gpu_model_runner import GPUModelRunner


def spread(values, ends, count, replace_from=0, replace_to=0):
    lengths = ends.diff(prepend=ends.new_zeros(1))
    return values.masked_fill(values == replace_from, replace_to).repeat_interleave(
        lengths, output_size=count
    )


def without_rewinding(runner, *arguments, bookkeep=GPUModelRunner._bookkeeping_sync, **keywords):
    batch = runner.input_batch
    generators, batch.generators = batch.generators, {}
    try:
        return bookkeep(runner, *arguments, **keywords)
    finally:
        batch.generators = generators


rejection_sampler.expand_batch_to_tokens = spread
GPUModelRunner._bookkeeping_sync = without_rewinding


class Mended:
    """vLLM imports this module in each worker in order to find it."""
