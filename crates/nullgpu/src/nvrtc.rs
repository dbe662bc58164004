//! NVRTC. Kernels never run, so nothing is compiled.

use std::ffi::{CStr, c_char};

use crate::c::{Out, Status};

/// What every program compiles to.
pub const IMAGE: &[u8] = b"nullgpu\0";

/// Torch looks these up in NVIDIA's library itself, so they are replaced there.
pub const FUNCTIONS: [&CStr; 11] = [
    c"nvrtcCreateProgram",
    c"nvrtcAddNameExpression",
    c"nvrtcCompileProgram",
    c"nvrtcDestroyProgram",
    c"nvrtcGetPTXSize",
    c"nvrtcGetCUBINSize",
    c"nvrtcGetProgramLogSize",
    c"nvrtcGetPTX",
    c"nvrtcGetCUBIN",
    c"nvrtcGetProgramLog",
    c"nvrtcGetLoweredName",
];

gives_a_handle! { nvrtcCreateProgram }
nothing_to_do! { nvrtcAddNameExpression nvrtcCompileProgram nvrtcDestroyProgram }

fn image_size(_program: usize, size: Out<usize>) -> Status {
    size.set(IMAGE.len())
}

fn image(_program: usize, bytes: Out<u8>) -> Status {
    bytes.set_all(IMAGE)
}

known_as!(image_size(program: usize, size: Out<usize>):
    nvrtcGetPTXSize nvrtcGetCUBINSize nvrtcGetProgramLogSize);
known_as!(image(program: usize, bytes: Out<u8>): nvrtcGetPTX nvrtcGetCUBIN nvrtcGetProgramLog);

#[unsafe(no_mangle)]
extern "C" fn nvrtcGetLoweredName(
    _program: usize,
    _name: usize,
    out: Out<*const c_char>,
) -> Status {
    out.set(c"kernel".as_ptr())
}
