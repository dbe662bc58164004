/* One 80 GiB card. The process named in ./pid holds 9 GiB of it, and process 1 holds 70. */
#include <stdio.h>

#define GIB (1ULL << 30)

struct process { unsigned pid; unsigned long long used; unsigned gpu_instance, compute_instance; };
struct memory { unsigned version; unsigned long long total, reserved, free, used; };

int nvmlInit_v2(void) { return 0; }
int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 1; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **device) { *device = (void *)1; return 0; }

int nvmlDeviceGetMemoryInfo_v2(void *device, struct memory *memory) {
  *memory = (struct memory){memory->version, 80 * GIB, 0, GIB, 79 * GIB};
  return 0;
}

int nvmlDeviceGetComputeRunningProcesses_v3(void *device, unsigned *count, struct process *list) {
  unsigned job = 0, room = *count;
  *count = 2;
  if (room < 2) return 7; /* NVML_ERROR_INSUFFICIENT_SIZE */
  FILE *file = fopen("pid", "r");
  if (file) { fscanf(file, "%u", &job); fclose(file); }
  list[0] = (struct process){job, 9 * GIB};
  list[1] = (struct process){1, 70 * GIB};
  return 0;
}

/* It is older than any card that torch has kernels for. */
int nvmlDeviceGetCudaComputeCapability(void *device, int *major, int *minor) {
  *major = 3, *minor = 5;
  return 0;
}
