# GLM-5.1. vLLM cannot emit its final state, so the teacher is its top 20 log-probabilities.
extends: large-target
target:
  model: zai-org/GLM-5.1-FP8
server:
  args: [--tensor-parallel-size, "8", --enable-auto-tool-choice, --tool-call-parser, glm47,
         --reasoning-parser, glm45]
