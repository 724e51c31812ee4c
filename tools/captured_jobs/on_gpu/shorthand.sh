# What the commands of tests/data/gpu_consoles.toml may use.
export PYTHONUNBUFFERED=1 NCCL_SOCKET_IFNAME=lo NCCL_NET=Socket NCCL_IB_DISABLE=1
# After a timeout torch waits four times this for dumps, by default a minute, before it ends the rank.
export TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC=2000
ulimit -c 0
shm() { mount -t tmpfs -o size="$1" tmpfs /dev/shm; }
shm 4G
once() { until grep -qs -- "$1" output logs/job.log; do sleep 0.2; done; }
# The log ends after so many seconds, as that of a job that still hangs does.
cut_off() { seconds=$1; shift; "$@" & sleep "$seconds"; }
# torchrun with so many ranks.
ranks() { count=$1; shift; torchrun --nproc-per-node="$count" train.py "$@"; }
# Two nodes, each with a torchrun and one rank.
nodes() {
  for node in 0 1; do
    unshare -u sh -c 'hostname $0; exec python -m torch.distributed.run "$@"' node$((node + 1)) \
      --nnodes=2 --node-rank=$node --master-addr=node1 train.py "$@" &
  done
  wait
}
# Two ranks that no launcher watches.
tasks() {
  for rank in 0 1; do RANK=$rank WORLD_SIZE=2 MASTER_ADDR=node1 MASTER_PORT=29500 python train.py "$@" & done
  wait
}
# The log and the dumps go to `logs`.
recorded() { TORCH_FR_DUMP_TEMP_FILE=$PWD/logs/rank_ "$@" > logs/job.log 2>&1; }
# Another job holds all of the GPU but so many MiB.
beside() {
  python train.py fill:"$1" sleep:600 > other.out 2>&1 &
  until grep -qs ready other.out; do sleep 0.2; done
  shift; "$@"
}
# The record goes to `logs`.
watched() { python -m faultbook watch --out logs "$@" > /dev/null 2>&1; }
