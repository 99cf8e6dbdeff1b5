#!/usr/bin/env bash
# Two nodes of eight GPUs, resumed when the job is requeued. NOT RUN: it has not been tried under Slurm.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --requeue
set -euo pipefail

export MIMO_LOADER_CACHE="$PWD/cache"  # on the shared file system, so that one rank builds the index
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

srun torchrun --nnodes "$SLURM_NNODES" --nproc-per-node 8 \
  --rdzv-backend c10d --rdzv-endpoint "$head:29500" --rdzv-id "$SLURM_JOB_ID" \
  --no-python mimo-sft \
  --component images=dp=4 --component language=pp=2,dp=6 \
  --hf-model HuggingFaceTB/SmolVLM-256M-Instruct --dataset-name cord_v2 \
  --micro-batch-size 12 --global-batch-size 96 --balance --train-iters 1000 \
  --checkpoint-dir checkpoints --checkpoint-interval 100 --load-checkpoint --output-dir model
