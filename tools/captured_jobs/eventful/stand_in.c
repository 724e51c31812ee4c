/* Enough of CUDA and NCCL for torch's own NCCL backend to run with no GPU, and so to print and dump what it does.
 *
 * Memory is the host's, and no kernel runs. Each rank counts the calls that it has made on a communicator, in a file that
 * the ranks share. A call is over once every rank has made as many. So sizes never differ, and a dead peer is only a
 * silent one, as within a node. stand_in.sh makes every function that is not here do nothing.
 */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { MOST_COMMS = 16, MOST_RANKS = 8, NOT_READY = 600 };

typedef struct {
  volatile long calls[MOST_RANKS];
  volatile int colours[MOST_COMMS][MOST_RANKS]; /* of each split, and 0 until that rank has come */
} Shared;
typedef struct { Shared *shared; int size, rank; volatile int aborted; } Comm;
typedef struct { long calls[MOST_COMMS]; } Event;
typedef struct { char path[128]; } UniqueId;

static Comm *comms[MOST_COMMS];
static int comm_count;

/* ---- CUDA */

int cudaEventRecord(Event *event) {
  for (int at = 0; at < comm_count; at++) event->calls[at] = comms[at]->shared->calls[comms[at]->rank];
  return 0;
}
int cudaEventQuery(Event *event) {
  for (int at = 0; at < comm_count; at++)
    for (int rank = 0; rank < comms[at]->size && !comms[at]->aborted; rank++)
      if (comms[at]->shared->calls[rank] < event->calls[at]) return NOT_READY;
  return 0;
}
int cudaEventSynchronize(Event *event) {
  while (cudaEventQuery(event)) usleep(1000);
  return 0;
}
int cudaDeviceSynchronize(void) {
  Event now = {0};
  cudaEventRecord(&now);
  return cudaEventSynchronize(&now);
}
int cudaStreamSynchronize(void) { return cudaDeviceSynchronize(); }
int cudaEventRecordWithFlags(Event *event) { return cudaEventRecord(event); }
int cudaEventCreateWithFlags(Event **event) { return !(*event = calloc(1, sizeof(Event))); }
int cudaStreamCreateWithPriority(void **stream) { return !(*stream = malloc(1)); }
int cudaMalloc(void **block, size_t size) { return !(*block = aligned_alloc(512, size)); }
int cudaHostAlloc(void **block, size_t size) { return cudaMalloc(block, size); }
int cudaMemcpyAsync(void *to, void *from, size_t size) { return !memmove(to, from, size); }
int cudaGetDeviceCount(int *count) { *count = 1; return 0; }
int cudaGetDevice(int *device) { *device = 0; return 0; }
int cudaDriverGetVersion(int *version) { *version = 13020; return 0; }
int cudaDeviceGetStreamPriorityRange(int *least, int *most) { *least = 0, *most = -3; return 0; }
int cudaStreamGetPriority(void *stream, int *priority) { *priority = 0; return 0; }
int cudaStreamIsCapturing(void *stream, int *status) { *status = 0; return 0; }
int cudaStreamGetCaptureInfo(void *stream, int *status) { *status = 0; return 0; }
int cudaGetDeviceProperties(int *fields) {
  enum { MEMORY = 72, MAJOR = 90, MINOR = 91, END = 250 }; /* places in cudaDeviceProp of CUDA 13 */
  for (int at = MEMORY; at < END; at++) fields[at] = 1024;
  strcpy((char *)fields, "Stand-in");
  fields[MAJOR] = 9, fields[MINOR] = 0;
  return 0;
}
int cuDevicePrimaryCtxGetState(int device, int *flags, int *active) { *flags = 0, *active = 1; return 0; }
int cuCtxGetCurrent(void **context) { *context = comms; return 0; }
static int nothing(void) { return 0; }
int cudaGetDriverEntryPointByVersion(char *name, void **function, int version, long flags, int *status) {
  *function = nothing, *status = 0;
  if (!strcmp(name, "cuDevicePrimaryCtxGetState")) *function = cuDevicePrimaryCtxGetState;
  if (!strcmp(name, "cuCtxGetCurrent")) *function = cuCtxGetCurrent;
  return 0;
}
void *__cudaRegisterFatBinary(void) { return comms; }
int __cudaPushCallConfiguration(void) { return 1; } /* so that the kernel is not launched */

/* ---- NCCL */

static int join(Comm **made, char *path, int size, int rank) {
  int file = open(path, O_RDWR | O_CREAT, 0600);
  if (ftruncate(file, sizeof(Shared))) abort();
  Comm *comm = *made = malloc(sizeof(Comm));
  *comm = (Comm){mmap(0, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0), size, rank};
  comm->shared->calls[rank] = 1;
  comms[comm_count++] = comm;
  return cudaDeviceSynchronize();
}
int ncclGetUniqueId(UniqueId *id) { return sprintf(id->path, "/dev/shm/comm_%d_%ld", getpid(), clock()) < 0; }
int ncclCommInitRankConfig(Comm **made, int size, UniqueId id, int rank) { return join(made, id.path, size, rank); }
int ncclCommSplit(Comm *parent, int colour, int key, Comm **made) {
  static int splits;
  volatile int *colours = parent->shared->colours[++splits];
  int own = colours[parent->rank] = colour + 2, size = 0, rank = 0;
  for (int other = 0; other < parent->size; other++) {
    while (!colours[other]) usleep(1000);
    if (colours[other] == own) size++, rank += other < parent->rank;
  }
  char path[64];
  sprintf(path, "/dev/shm/split_%d_%d", splits, colour);
  *made = 0;
  return colour < 0 ? 0 : join(made, path, size, rank);
}
int ncclGetVersion(int *version) { *version = 23203; return 0; }
int ncclCommCount(Comm *comm, int *size) { *size = comm->size; return 0; }
int ncclCommUserRank(Comm *comm, int *rank) { *rank = comm->rank; return 0; }
int ncclCommGetAsyncError(Comm *comm, int *error) { *error = 0; return 0; }
int ncclCommAbort(Comm *comm) { comm->aborted = 1; return 0; }
int ncclCommRevoke(Comm *comm) { return ncclCommAbort(comm); }
static int call(Comm *comm) { comm->shared->calls[comm->rank]++; return 0; }
int ncclAllReduce(void *in, void *out, size_t count, int type, int op, Comm *comm) { return call(comm); }
int ncclAllGather(void *in, void *out, size_t count, int type, Comm *comm) { return call(comm); }
