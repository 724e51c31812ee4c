#!/bin/bash
# Check every GPU, node and link of an allocation. Submit it from a folder that the nodes share, with the job's
# environment active and the job's own partition and account:
#
#   CHECKPOINTS=/shared/run1 sbatch --nodes=4 preflight.sbatch
#
# It takes whole nodes. Add --gpus-per-node if your site wants GPUs asked for. The job's size goes in variables, such as
# FAULTBOOK_WORKERS=8. It exits with 1 if a check fails, or if the GPUs or NCCL could not be measured, so a job can be
# started with --dependency=afterok. Without GPUs, set FAULTBOOK_REQUIRE=collectives.
#SBATCH --job-name=preflight
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --ntasks-per-node=1
#SBATCH --time=20

out=$PWD/preflight-$SLURM_JOB_ID # one for each job, so that no earlier file can stand in for a node
options=(--out "$out" --path "${CHECKPOINTS:-$PWD}")
master=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# One task on each node, with all of its CPUs and GPUs, even if the job was submitted with --gpus-per-task.
unset SLURM_GPUS_PER_TASK SLURM_TRES_PER_TASK SLURM_TRES_BIND SLURM_GPU_BIND SLURM_NTASKS_PER_GPU SLURM_CPUS_PER_TASK
each_node=(srun --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --whole --kill-on-bad-exit=0)
[ -z "${SLURM_GPUS_ON_NODE:-}" ] || each_node+=(--gpus-per-node="$SLURM_GPUS_ON_NODE" --gpu-bind=none)

# Each node by itself: torchrun starts no worker until every node has joined, so it cannot name one that does not.
"${each_node[@]}" --time=5 faultbook preflight "${options[@]}" >/dev/null

# All together, with a rank on each GPU: links, bandwidth, clocks and the shared folder.
"${each_node[@]}" --time=12 torchrun \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${SLURM_GPUS_ON_NODE:-1}" \
    --rdzv-backend c10d --rdzv-endpoint "$master:29500" --rdzv-id "$SLURM_JOB_ID" --rdzv-conf join_timeout=120 \
    -m faultbook preflight "${options[@]}" >/dev/null

# The report comes from the files, so there is one even if rank 0 died. Its exit status is the job's.
faultbook preflight --merge --out "$out" --expect "$SLURM_JOB_NODELIST" --require "${FAULTBOOK_REQUIRE:-gpu,collectives}"
