"""As `cpu_blocks`, and appends each block's position, anchor and drafts to the file that DRAFTS_FILE names.

Pass `--worker-extension-cls recorded_drafts.Recorded`.
"""

import json
import os
from pathlib import Path

import cpu_blocks
from vllm.v1.spec_decode.dflash import DFlashProposer
from vllm.v1.worker.gpu.spec_decode.dflash.speculator import DFlashSpeculator


def record(drafter_class, inputs_of):
    propose = drafter_class.propose

    def recording(drafter, *arguments, **keywords):
        drafts = propose(drafter, *arguments, **keywords)
        inputs, slots = inputs_of(drafter)
        with Path(os.environ["DRAFTS_FILE"]).open("a") as file:
            for at, own in enumerate(drafts.tolist()):
                anchor = int(inputs.positions[at * slots]), int(inputs.input_ids[at * slots])
                print(json.dumps([*anchor, *own]), file=file)
        return drafts

    drafter_class.propose = recording


record(DFlashProposer, lambda runner_v1: (runner_v1, 1 + runner_v1.num_speculative_tokens))
record(DFlashSpeculator, lambda runner_v2: (runner_v2.input_buffers, runner_v2.num_query_per_req))


class Recorded(cpu_blocks.Mended):
    """vLLM imports this module in each worker in order to find it."""
