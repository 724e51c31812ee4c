# `. ./stand_in.sh` builds stand_in.c, for the torch 2.16 of `with_torch`.
newer=$(with_torch 2.16 -c 'import sys; print(sys.executable)')
libraries=$(dirname "$newer")/../lib/python3.*/site-packages/torch/lib
for name in $(nm -Du $libraries/lib*.so | grep -oE '\b((__)?cuda|nccl)[A-Z]\w+' | sort -u); do
  grep -q "\b$name(" stand_in.c || echo "int $name(void) { return 0; }"
done > others.c
cc -shared -fPIC -Wl,-soname,libcuda.so.1 -o libcuda.so.1 stand_in.c others.c
export LD_PRELOAD="$PWD/libcuda.so.1"

# torchrun with so many ranks, and with the options in OPTIONS.
ranks() { count=$1; shift; "$newer" -m torch.distributed.run --nproc-per-node="$count" $OPTIONS on_nccl.py "$@"; }
# The log and the dumps go to `logs`.
recorded() { TORCH_FR_DUMP_TEMP_FILE=$PWD/logs/rank_ "$@" > logs/job.log 2>&1; }
