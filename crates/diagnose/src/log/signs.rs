//! The messages that oomless knows. Where two overlap, the earlier in the table stands.

use std::sync::LazyLock;

use regex::bytes::Regex;

use super::compile;
use crate::Cause::{
    self, AbiMismatch, DecoderExhaustion, FdExhausted, GpuCapacity, GpuHugeRequest,
    GpuLibraryAlloc, GpuOtherProcess, HostAllocFailed, HostOomKill, MapLimit, NotMemory,
    PinnedMemory, ShmExhausted, ThreadLimit, WorkerDied,
};
use crate::Weight::{self, Direct, Echo, Error, Hint, Launcher, Lost, Poison};

pub(crate) const GPU_ALLOCATOR: &str = "gpu-allocator";

pub(crate) const SOME_SHORTAGE: &str = "some-shortage";

pub(super) struct Sign {
    /// Run records hold this name, so it must not change.
    pub name: &'static str,
    pub cause: Cause,
    pub weight: Weight,
    /// Matched against text in lower case with no white space.
    dense: &'static str,
    /// Matched against lines as they were printed, for messages too short to be sure of otherwise.
    spaced: &'static str,
    /// What the innermost frames must hold.
    within: &'static str,
    /// What the message tells a reader who does not know it.
    means: &'static str,
}

const fn sign(name: &'static str, cause: Cause, weight: Weight, dense: &'static str) -> Sign {
    Sign { name, cause, weight, dense, spaced: "", within: "", means: "" }
}

impl Sign {
    const fn or_line(self, spaced: &'static str) -> Self {
        Self { spaced, ..self }
    }

    const fn within(self, within: &'static str) -> Self {
        Self { within, ..self }
    }

    const fn means(self, means: &'static str) -> Self {
        Self { means, ..self }
    }
}

const RUNTIME_OOM: &str = r"(cuda|hip) (runtime)? (error|failure):? (\(?\d+\)?:?)? '? out of memory | error=2: out of memory
    | (cuda|hip) _? error _? (out_?of_?memory|memory allocation)";
const NO_MEMORY: &str = r"(\[errno 12\])? cannot allocate memory";
/// How any library might put it.
const SHORTAGE: &str = r"out[_-]? of[_-]? (device|host|gpu)? _? memory | (not enough|insufficient) (free|available|gpu|device|video|system)? (memory|v?ram)
    | (could not|couldn't|can't|cannot|failed to|unable to) alloc(ate)? (enough|device|gpu|host|cpu|the requested)? (memory|tensor|buffer|[\d.,]+ ([kmgt]i?b|bytes))
    | (memory allocation|[cm]alloc) (has)? fail";
const TRY_AGAIN: &str = r"(\[errno 11\])? resource temporarily unavailable";
const BAD_ALLOC: &str = r"std::bad_alloc | std::bad_array_new_length | error: bad allocation | memoryerror: std::bad_alloc";

#[rustfmt::skip]
static SIGNS: &[Sign] = &[
    // Kernel faults
    sign("device-assert", NotMemory, Poison,
        r"device-side assert triggered | thread: \[\d+,\d+,\d+\] assertion | cudaerrorassert")
        .means("A kernel's assertion failed, most often on an index or label out of range."),
    sign("illegal-access", NotMemory, Poison,
        r"illegal memory access | cuda error: (misaligned address|unspecified launch failure|an illegal instruction|uncorrectable ecc)
        | cuda_?error_?illegal_?address | memory access fault by gpu")
        .means("A kernel faulted. That is a bug or a failing card, and more memory would not help."),
    sign("on-chip-memory", NotMemory, Error,
        r"out of resources?: (shared memory|tensor memory|threads) | too many resources requested for launch | uses too much shared data")
        .means("A kernel asks for more on-chip resources than this GPU has. That is not the card's memory or /dev/shm."),

    // Pinned host memory
    sign("pin-failed", PinnedMemory, Direct, RUNTIME_OOM)
        .within(r"pin memory thread | in _?pin_memory | \.pin_memory\( | pin_memory\.py | (empty|zeros)(_like)?\([^\x22]*pin_memory= | hostallocator | hostalloc | mallochost | hostregister | alloc_pinned")
        .means("CUDA says \"out of memory\" when it cannot lock host pages too. No GPU tensor failed."),
    sign("pinned-alloc", PinnedMemory, Direct,
        r"(failed|unable) to (allocate|register) .{0,30} pinned | could not allocate pinned host | (cuda|cumem|hip) (hostalloc|mallochost|hostregister|hostmalloc) .{0,80} (fail|out of memory)
        | failed to alloc \d+ bytes on host | failed to cuda host alloc | (trying|failed|unable) to pin (host)? memory"),
    sign("pin-refused", PinnedMemory, Hint, r"cuda error: (invalid argument|os call failed)").within(r"in _?pin_memory | \.pin_memory\(")
        .means("CUDA says this when it cannot lock that many host pages."),

    // GPU memory
    sign(GPU_ALLOCATOR, GpuCapacity, Direct,
        r"(cuda|hip|xpu|npu|musa|mlu|mps backend) out of memory | allocation on device (\d+ would exceed allowed memory)?
        | tried to allocate [\d.]+ [kmgt]ib (\(|\.)[gn]pu"),
    sign("buffer-too-large", GpuHugeRequest, Direct,
        r"invalid buffer size: [\d.]+ [gmt]i?b | total bytes of ndarray > 2 | current platform can not allocate memory block with size larger")
        .means("The device refuses one buffer of this size, whatever is free."),
    sign("gpu-taken", GpuOtherProcess, Direct, r"free memory on device .{0,50} on startup is less than")
        .means("The card was already in use when the job started."),
    sign("gpu-pool", GpuCapacity, Direct,
        r"no available memory for the cache blocks | larger than the (available kv cache memory|maximum number of tokens that can be stored in kv cache)
        | oom when allocating tensor | resource_exhausted: (out of memory|xla|error|attempting|ran out) | out of memory (allocating|to allocate) [\d,]+ bytes \((allocated|total)
        | ran out of memory in memory space hbm | no executable batch size found | not enough gpu video memory | insufficient memory \(0+8:kiogpu
        | (ur_result|pi)_error_out_of_(device_memory|resources) | failed to allocate memory for requested buffer"),
    sign("allocator-assert", GpuCapacity, Hint, r"nvml_success == r internal assert failed .{0,120} cudacachingallocator")
        .means("PyTorch ran out of GPU memory, and then failed to list the card's processes. That happens on MIG slices."),
    sign("cuda-runtime", GpuLibraryAlloc, Direct, RUNTIME_OOM)
        .means("The request came from outside PyTorch's allocator: the CUDA context, a library or an extension."),
    sign("gpu-library", GpuLibraryAlloc, Direct,
        r"(cublas|cudnn|cusolver|cusparse|curand|hipblas|cufft) _ (status_)? (alloc|allocation)_failed | device_allocation_failed | miopenstatusallocfailed
        | rocblas_status_memory_error | failed to cuda (calloc|malloc) | (cuda|hip)malloc (async|managed)? (\(.{0,80}\))? failed | cuda error.{0,80}?[:\x22'(] out of memory | \[cuda\]: out of memory
        | cuda driver error: out of memory | gpuassert: out of memory | error 2: out of memory | error out of memory at line | std::bad_alloc: (out_of_memory|cuda error|rmm)
        | cuda (execution|kernel)? failed with error 2 \D | nccl warn .{0,60} out of memory")
        .means("The request came from a library, outside PyTorch's allocator."),
    sign("no-workspace", GpuLibraryAlloc, Hint,
        r"unable to find a valid cudnn algorithm | (find|get) was unable to find an engine | (cublas|cudnn)_status_not_initialized
        | (cudnn_status|cusolver_status|cufft)_internal_error | failed to get convolution algorithm")
        .means("The library says this when it gets no memory for its handle or workspace, and also when it is badly installed."),

    // Video decoders
    sign("codec-open", DecoderExhaustion, Direct,
        r"av\.error\.(memory|blockingio)error (: \[errno 1[12]\] (cannot allocate memory|resource temporarily unavailable))?
        | (avcodec_open2|(open|opening|initialize|initializing) (the)? (video)? (codec|decoder|encoder)|ff_frame_thread_encoder_init|scaling graph) .{0,120}? (cannot allocate memory|resource temporarily unavailable)
        | (avcodec_open2|open codec) .{0,80}? [(:] -1[12] | (decoder|hw device) .{0,40}? cannot allocate memory | cuvidcreatedecoder .{0,120}? out_?of_?memory")
        .means("FFmpeg says this when it cannot start a decoder's threads, however much RAM is free."),
    sign("codec-memory", DecoderExhaustion, Direct, NO_MEMORY).within(r"\x22av/ | codeccontext | _video_decoder\.py"),
    sign("codec-threads", DecoderExhaustion, Direct, TRY_AGAIN).within(r"\x22av/ | codeccontext | decord | torchcodec | video_reader"),

    // Mismatched binaries
    sign("missing-symbol", AbiMismatch, Direct,
        r"undefined symbol | symbol not found: _ | symbol \w+,? version \S{1,40} not defined in file | version `(glibcxx|cxxabi|glibc)_[\d.]+' not found
        | the specified procedure could not be found | procedure entry point .{0,200} could not be located")
        .means("It was built against other libraries than the ones installed."),
    sign("version-mismatch", AbiMismatch, Direct,
        r"operator torch(vision|audio)::\w+ does not exist | (no such|could not find the) operator torch(vision|audio)::
        |  couldn't load custom c\+\+ ops | compiled with different cuda (major)? versions
        | numpy\.(dtype|ndarray|ufunc) size changed | compiled using numpy 1\.x cannot be run | compiled against (api|abi) version | _array_api not found
        | no kernel image is available | (cuda|hip) error: invalid device function | compiled with an unsupported toolchain | cudnn version incompatibility
        | xformers can't load c\+\+/cuda extensions | lib(torch|c10|cudart)\w*\.so[\d.]*: cannot open shared object
        | module 'torchvision' has no attribute 'extension' | detected cuda version \([\d.]+\) mismatches"),
    sign("bad-alloc-in-extension", AbiMismatch, Hint, BAD_ALLOC)
        .within(r"torchcodec | import (torch|decord|flash|xformers) | _cuda_version\( | load_library | ctypes[/\\]__init__")
        .means("An extension built for another torch reads a garbage size and asks for that much. RAM is seldom short."),

    // Descriptors, mappings and /dev/shm
    sign("open-files", FdExhausted, Direct,
        r"(unable to open shared memory object .{0,90})? too many open files | \[errno 2[34]\] | os error 2[34] (\D|$) | no file descriptors available | filedescriptor out of range in select | too many fds"),
    sign("ancdata", FdExhausted, Direct, r"received \d+ items of ancdata")
        .means("The kernel dropped a descriptor that a worker sent, which it does at the open-file limit."),
    sign("mmap-small", MapLimit, Direct,
        r"unable to mmap \d{1,7} bytes from file <[^>]*>: cannot allocate memory | max_map_count (is|limit|reached|exceeded)")
        .means("A mapping this small is refused when the process has too many, not when RAM is short."),
    sign("shm-full", ShmExhausted, Direct,
        r"insufficient shared memory | out of shared memory | unable to (write to|resize) file </?(torch_|filename not) | unable to allocate shared memory
        | error while creating shared memory segment | failed to extend /dev/shm | posix_fallocate failed : no space | no space left on device.{0,12} /dev/shm
        | not enough (free)? space in /dev/shm | could not allocate shared memory")
        .means("Workers and NCCL pass data through files in /dev/shm, so this is not the disk."),
    sign("shm-no-space", ShmExhausted, Direct, r"no space left on device")
        .within(r"semlock | shared_memory | _share_(fd|filename) | _new_(shared|using_f) | /dev/shm | multiprocessing[/\\]heap"),
    sign("shm-object", FdExhausted, Hint, r"unable to open shared memory object .{0,60}? in read-write mode (:? no space)?")
        .means("Opening a shared tensor usually fails for want of a descriptor."),
    sign("bus-error", ShmExhausted, Hint, r"signal: bus error | fatal python error: bus error | signal 7 \(sigbus | signal sigbus | exitcode: -7 | caught signal 7")
        .or_line(r"(?m)Bus\ error(\ +\(core|\s*$)")
        .means("SIGBUS comes from touching a mapped page that has no backing, most often in a full /dev/shm."),

    // Threads
    sign("no-thread", ThreadLimit, Direct,
        r"can't start new thread | thread creation failed | pthread_create (\(\))? (has)? failed | failed to (create|spawn|launch) (a|new|worker)? thread | can't spawn new thread
        | (return code|error code) from pthread_create | omp: error \#34 | unable to create (new)? native thread | fork: (retry:)? resource temporarily
        | thread constructor failed | threadpoolbuilderror | creation via pthread_create | system_error' what\(\): resource temporarily unavailable
        | runtimeerror: resource temporarily unavailable | could not (create|start|spawn) thread | cannot fork"),
    sign("no-fork", ThreadLimit, Direct, TRY_AGAIN).within(r"fork | _execute_child | thread | posix_spawn"),

    // Host memory
    sign("oom-killer", HostOomKill, Direct,
        r"out of memory: kill(ed)? process | invoked oom-killer | oom[-_]kill (event|:constraint) | (reason|status|state)\x22?: \x22? oomkilled | oomkilled\x22?: true
        | task \d+: out of memory | exceeded (job|step|a|its|the)? memory (resource)? limit | term_memlimit | job killed: v?mem | beyond (the)? '?physical'? memory limit
        | (node|host) (was)? running low on memory | due to memory pressure \(oom | rayoutofmemoryerror | low on resource: memory | after using all available ram
        | allocate more memory than is available | killed by the cgroup oom killer | oom killer terminated | use an instance type with more memory | gone over cgroup memory limit")
        .or_line(r"(?m)\bOUT_OF_ME(MORY|\+)\ +0:125|\ OOMKilled(\ |$)"),
    sign("cpu-allocator", HostAllocFailed, Direct,
        r"defaultcpuallocator: (can't allocate|not enough) memory (.{0,80} cannot allocate memory)? | \$ torch: (not enough|unable to mmap) memory
        | unable to allocate [\d.]+ [kmgtpe]ib for an array | unable to allocate array with shape | arraymemoryerror | arrowmemoryerror | (re|m)alloc of size \d+ failed
        | insufficient memory\) failed to allocate | memory allocation of \d+ bytes failed | paging file is too small | winerror (1455|8) \] | (os error|error code: <) 1455
        | unable to mmap \d+ bytes .{0,200}? cannot allocate memory | memory allocation still failed | c error: out of memory | could not allocate bytes object
        | failed to map segment from shared object | cannot allocate memory for thread-local | llvm error: out of memory"),
    sign("static-tls", NotMemory, Error, r"cannot allocate memory in static tls block")
        .means("That is a fixed table in the dynamic loader, not RAM. Import this library first, or preload it."),
    sign("memlock", PinnedMemory, Direct, r"(ibv_reg_mr|ibv_create_[cq][qp]|mlock) .{0,60}? (cannot allocate memory|failed)")
        .means("Locked memory has a limit of its own: ulimit -l."),
    sign("no-memory", HostAllocFailed, Direct, NO_MEMORY).or_line(r"(?m)(^|[\s:(])MemoryError(:[^\n]{0,20}|\(\)|\s*$|\ [A-Z\[])"),
    sign("bad-alloc", HostAllocFailed, Hint, BAD_ALLOC)
        .means("C++ was refused memory. With RAM to spare, that means an extension built for another torch, most often torchcodec."),
    sign("sigkill", HostOomKill, Hint,
        r"killed by signal: killed | exit ?code:? -9 | (with|return|exit) (exit)? code:? =? -9 | signal 9 \((sigkill|killed) | (with|by|from) signal:? (9 (\D|$)|sigkill|killed)
        | signals\.sigkill | sigkill\(-9\) | exit(ed)? (with)? (code|status) :? \(? 137 | signal: (9, sigkill|killed) | task \d+: killed | killed signal terminated program | exit status -9")
        .or_line(r"(?m)(^|[\]\d\ ])Killed(:\ 9)?[\ \t]*$ | \d\ +Killed\ + | ^\[\d+\].{0,12}[Kk]illed\ + | zsh:\ killed | (?u:已杀死|强制終了|Getötet|Убито)")
        .means("The process got SIGKILL. On a training machine that is nearly always the kernel's out-of-memory killer."),

    sign("some-gpu-shortage", GpuLibraryAlloc, Hint, SHORTAGE)
        .within(r"(cuda|gpu|vram|video memory|hip[a-z]*alloc|rocm|on device|device_? memory|nvidia|tensorrt|triton) .{0,200} $"),
    sign("mentions-memory", NotMemory, Error, SHORTAGE)
        .within(r"(value|key|type|index|attribute|assertion|lookup|notimplemented|filenotfound)error: .{0,120} $"),
    sign(SOME_SHORTAGE, HostAllocFailed, Hint, SHORTAGE).within(r"(error|exception|fatal|abort) .{0,100} $"),

    // Crashes and limits that are not about memory
    sign("segfault", NotMemory, Error,
        r"fatal python error: (segmentation fault|floating|illegal instruction) | (signal:|unexpected) (segmentation fault|illegal instruction|floating)
        | segmentation fault (\(core|: 11) | signal (11 \(|sigsegv) | exit ?code:? -11 | sigsegv\(-11 | illegal instruction \(core | windows fatal exception | exit code -10737\d{5}
        | double free or corruption | (free|munmap_chunk|malloc)\(\): (invalid|corrupted|unaligned|memory corruption) | corrupted (size vs|double-linked)")
        .or_line(r"(?m)Segmentation\ fault\s*$")
        .means("Native code crashed, and no failed allocation came before it."),
    sign("disk-full", NotMemory, Error, r"no space left on device | disk quota exceeded | pytorchstreamwriter failed writing")
        .means("A disk is full."),
    sign("time-limit", NotMemory, Error, r"due to (time limit|preemption|node failure) | term_runlimit | walltime \d+ exceeded")
        .means("The scheduler ended the job."),

    // Processes that are gone
    sign("abort", WorkerDied, Lost, r"fatal python error: aborted"),
    sign("worker-gone", WorkerDied, Lost,
        r"dataloader worker \(pid[\d(),s]*\) (exited unexpectedly|is killed by signal) | (a worker|the actor) died | worker unexpectedly exits | brokenprocesspool | terminatedworkererror
        | (terminated|died) (abruptly|unexpectedly) | abruptly died | background workers are no longer alive | pin memory thread exited unexpectedly | workerlosterror
        | kernel (died|crashed|appears to have died) | kernelrestarter: restarting | deadkernelerror | workercrashederror"),
    sign("peer-gone", WorkerDied, Echo,
        r"connection (reset|closed) by (remote)? peer | (brokenpipe|connectionreset|connectionrefused|eof)error | broken pipe | remote process exited | ncclremoteerror
        | socket closed | failed to recv, got 0 bytes | (_?queue\.)empty")
        .means("This is what a process sees when another one has died."),
    sign("collective-failed", NotMemory, Echo,
        r"collective operation timeout | nccl (error|communicator was aborted) | distbackenderror | nccl(unhandledcuda|system|internal)error | timed out waiting \d+ms | dataloader timed out")
        .means("One process stopped answering the others. Its own output says why."),
    sign("stopped", NotMemory, Echo, r"signalexception | received \d+ death signal | cancelled at \d").or_line(r"(?m)^KeyboardInterrupt"),
    sign("child-failed", WorkerDied, Launcher,
        r"childfailederror:? | failed \(exitcode: -?\d+\) | calledprocesserror:? | process(exited|raised)exception:? | exits with return code | exited with exit code [1-9]"),

    // Everything else that ends a program
    sign("exception", NotMemory, Error, "")
        .or_line(r"(?m)\b[A-Za-z_][\w.]*(Error|Exception)(:|\s*$) | ^Exception: | terminate\ called\ after | ^StopIteration | Aborted\ +\(core"),
    sign("complaint", NotMemory, Launcher, "")
        .or_line(r"\b(ERROR|FATAL|CRITICAL)\b | [Cc]heck\ failed | error\ occurred | NCCL\ WARN | \b[Ee]rror:\ \w | [Aa]ssertion\ .*failed"),
];

pub(super) struct Patterns {
    pub dense: Option<Regex>,
    pub spaced: Option<Regex>,
    pub within: Option<Regex>,
}

pub(super) fn all() -> impl Iterator<Item = (&'static Sign, &'static Patterns)> {
    static PATTERNS: LazyLock<Vec<Patterns>> = LazyLock::new(|| {
        let optional = |source: &str| (!source.is_empty()).then(|| compile(source));
        let patterns = |sign: &Sign| Patterns {
            dense: optional(sign.dense),
            spaced: optional(sign.spaced),
            within: optional(sign.within),
        };
        SIGNS.iter().map(patterns).collect()
    });
    SIGNS.iter().zip(PATTERNS.iter())
}

/// What the sign of this name tells a reader who does not know it.
pub(crate) fn meaning(name: &str) -> Option<String> {
    let sign = SIGNS.iter().find(|sign| sign.name == name)?;
    (!sign.means.is_empty()).then(|| sign.means.to_owned())
}
