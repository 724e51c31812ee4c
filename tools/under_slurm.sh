#!/bin/bash
# Run the examples under a real Slurm, on four nodes in private namespaces. node03 has a slow link. Slurm hands out two
# GPUs on each node, but they are only device files, so the ranks use Gloo.
#
#   sudo apt-get install slurmctld slurmd slurm-client
#   sudo env PATH="$PWD/.venv/bin:$PATH" tools/under_slurm.sh preflight requeue
#
# It needs root, changes nothing outside its namespaces, and exits with 0 if each example did what it should.
set -euo pipefail
if [ "${1:-}" != inside ]; then
    exec unshare --mount --net --uts --pid --fork --kill-child --mount-proc "$0" inside "${@:-preflight}"
fi
examples=$(realpath "$(dirname "$0")/../examples")
mount -t tmpfs none /run
mkdir -p /run/slurm/{state,job}
cd /run/slurm/job

cat >/run/slurm/slurm.conf <<EOF
ClusterName=trial
SlurmctldHost=login
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SlurmdParameters=config_overrides
StateSaveLocation=/run/slurm/state
SlurmdSpoolDir=/run/slurm/spool-%n
SlurmdPidFile=/run/slurm/%n.pid
SlurmctldPidFile=/run/slurm/slurmctld.pid
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
GresTypes=gpu
NodeName=node[01-04] CPUs=2 RealMemory=4000 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES
PartitionName=urgent Nodes=ALL PriorityTier=2
EOF
for n in 0 1; do mknod "/run/slurm/gpu$n" c 1 3; done
echo 'Name=gpu File=/run/slurm/gpu[0-1]' >/run/slurm/gres.conf
echo CgroupPlugin=cgroup/v1 >/run/slurm/cgroup.conf
export SLURM_CONF=/run/slurm/slurm.conf

printf '127.0.0.1 localhost\n10.77.0.254 login\n' >/run/hosts
mount --bind /run/hosts /etc/hosts
hostname login
ip link set lo up
ip link add hub type bridge
ip addr add 10.77.0.254/24 dev hub
ip link set hub up
for n in 1 2 3 4; do echo "10.77.0.$n node0$n" >>/run/hosts; done
slurmctld -D >/run/slurm/slurmctld.log 2>&1 &

for n in 1 2 3 4; do
    ip netns add "node0$n"
    ip link add "port$n" type veth peer name eth0 netns "node0$n"
    ip link set "port$n" master hub up
    ip -n "node0$n" addr add "10.77.0.$n/24" dev eth0
    ip -n "node0$n" link set eth0 up
    ip -n "node0$n" link set lo up
    tc -n "node0$n" qdisc add dev eth0 root tbf rate "$((n == 3 ? 40 : 200))mbit" burst 256kb latency 50ms
    # `ip netns exec` mounts a fresh /sys, which also keeps the host's cgroups from slurmd.
    ip netns exec "node0$n" unshare --uts sh -c "hostname node0$n; exec slurmd -D" >"/run/slurm/node0$n.log" 2>&1 &
done
for _ in $(seq 60); do
    [ "$(sinfo -h -t idle -o %D 2>/dev/null)" = 4 ] && break
    sleep 1
done
sinfo --version
sinfo

expect() { # FILE PATTERN
    grep -q -- "$2" "$1" || {
        echo "FAILED: $1 lacks '$2'"
        tail -n 40 ./*.txt ./*.log
        exit 1
    }
}

preflight() {
    echo "== Plain srun with a GPU for each task, and a fifth host expected"
    srun --nodes=4 --ntasks-per-node=2 --gpus-per-task=1 --immediate=30 \
        faultbook preflight --out alone --expect 'node[01-05]' --max-bytes 4K >alone.txt || true
    expect alone.txt "^FAIL: Preflight failed on node05, out of 5 nodes"
    expect alone.txt "Only some of this node.s GPUs were tested"

    echo "== examples/preflight.sbatch, submitted with a GPU for each task"
    sbatch --wait --nodes=4 --ntasks-per-node=2 --gpus-per-task=1 --output=report.txt --error=progress.txt \
        "$examples/preflight.sbatch" && exit 1
    cat report.txt
    expect report.txt "^FAIL: Preflight failed on node03, out of 4 nodes"
    expect report.txt "node03 (ranks 4-5)"
}

attempts() { # NAME BODY: run a job under requeue.sbatch, in a folder of its own
    echo "== examples/requeue.sbatch: $1"
    mkdir "/run/slurm/job/$1"
    cd "/run/slurm/job/$1"
    printf '#!/bin/bash\n%s\n' "$2" >train.sbatch
    sbatch --quiet "$examples/requeue.sbatch" "${@:3}" train.sbatch
}
await() { timeout 600 sh -c "until $1; do sleep 1; done"; }
settle() {
    await '[ -z "$(squeue --noheader)" ]'
    cat requeue.log
}

requeue() {
    local steps='for step in $(seq 600); do echo "$(date "+%F %T") step $step loss 1.$step"; sleep 1; done'
    local once='[ -e started ] && exit 0; touch started'

    attempts bug 'python3 -c "{}[0]"'
    settle
    expect requeue.log "Stopping: a retry would not help"

    attempts bad_gpu 'echo "$(hostname):7:7 [0] NCCL WARN Cuda failure '"'uncorrectable ECC error encountered'"'"; exit 1'
    settle
    expect requeue.log "Attempt 4 is job .*, without node0.,node0.,node0.\.$"
    expect requeue.log "Stopping: it has been retried 3 times"

    attempts preempted "$once; $steps" --nodes=4 --exclusive
    await '[ -e started ]'
    srun --partition=urgent --exclusive true
    settle
    expect requeue.log "Attempt 2"

    attempts cancelled "$once; $steps"
    await '[ -e started ]'
    scancel --name=train.sbatch
    settle
    expect requeue.log "Stopping: a retry would not help"

    attempts time_limit "$once; $steps" --time=1
    settle
    expect requeue.log "Attempt 2"

    attempts node_failure "$once; srun bash -c '$steps'" --nodes=3
    await 'grep -qs "step 3" attempt-*.log'
    scontrol update nodename=node03 state=down reason=trial
    settle
    expect requeue.log "Attempt 2 is job .*, without node03"
    scontrol update nodename=node03 state=resume
}

for example in "${@:2}"; do "$example"; done
echo "Each example did what it should."
