#!/usr/bin/env bash
# Train on several nodes: sbatch scripts/train.slurm RECIPE --from DATA_RUN --out RUN
# Both run folders must be on a file system that all the nodes share.
#SBATCH --job-name=eagle-train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=24:00:00
# Ten minutes before the limit, have the ranks save and exit. Submitting the job again resumes it.
#SBATCH --signal=TERM@600
set -euo pipefail

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun --kill-on-bad-exit=0 torchrun \
    --nnodes "$SLURM_NNODES" --nproc-per-node gpu --shutdown-timeout 540 \
    --rdzv-backend c10d --rdzv-endpoint "$first_node:29500" --rdzv-id "$SLURM_JOB_ID" \
    -m eagle_train distill "$@"
