# One image for the extraction server and the trainer. Build it from the root of the checkout:
#     docker build -f scripts/kubernetes/Dockerfile -t YOUR_IMAGE .
# vLLM's own image brings torch, a compiler and the CUDA toolkit, which DeepSpeed and torch.compile need too.
FROM vllm/vllm-openai:v0.32.0

# Only the package is copied, so that no logs or runs in the checkout reach the image.
WORKDIR /opt/eagle-train
COPY pyproject.toml README.md LICENSE ./
COPY eagle_train eagle_train
COPY recipes recipes
COPY data data
RUN python3 -m pip install --no-cache-dir ".[deepspeed,vllm]"

WORKDIR /
ENTRYPOINT []
CMD ["eagle-train", "--help"]
