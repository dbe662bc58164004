//! `AVCodecContext`: one decoder, with no threads.

use std::ffi::CStr;
use std::ptr;

use super::api::{Api, END_OF_FILE, Owned, Pointer, TRY_AGAIN, api};
use super::{Frame, Packet, Parameters};
use crate::video::Fault;

/// Added to the level of each of a decoder's messages, which puts it past any that is shown.
const SILENCE: &CStr = c"128";

pub enum Received {
    Frame,
    NeedsPacket,
    End,
}

pub struct Codec {
    api: &'static Api,
    context: Owned,
}

impl Codec {
    pub fn for_stream(parameters: &Parameters) -> Result<Self, Fault> {
        let api = api()?;
        let name = parameters.codec.as_str();
        // SAFETY: the lookups take any name or number, and the parameters are live.
        unsafe {
            // FFmpeg's own AV1 decoder needs hardware.
            let decoder = if name == "av1" {
                let found = [c"libdav1d", c"libaom-av1"]
                    .map(|name| (api.avcodec_find_decoder_by_name)(name.as_ptr()));
                found.into_iter().find(|decoder| !decoder.is_null()).unwrap_or(ptr::null_mut())
            } else {
                (api.avcodec_find_decoder)(parameters.id)
            };
            Self::open(api, decoder, name, Some(parameters))
        }
    }

    pub fn for_images(name: &CStr) -> Result<Self, Fault> {
        let api = api()?;
        // SAFETY: the lookup takes any name.
        unsafe {
            let decoder = (api.avcodec_find_decoder_by_name)(name.as_ptr());
            Self::open(api, decoder, &name.to_string_lossy(), None)
        }
    }

    /// # Safety
    /// `decoder` is null or an `AVCodec`.
    unsafe fn open(
        api: &'static Api,
        decoder: Pointer,
        name: &str,
        parameters: Option<&Parameters>,
    ) -> Result<Self, Fault> {
        if decoder.is_null() {
            return Err(Fault::NoDecoder(name.into()));
        }
        let strictness = match name {
            // It marks the frames that it conceals. Told to fail, it also fails on a sound open
            // group, whose first frames refer to ones before the keyframe.
            "h264" => [(c"err_detect", c"crccheck"), (c"strict", c"normal")],
            // Only then does dav1d check that each tile's bits end where they should.
            "av1" => [(c"err_detect", c"explode"), (c"strict", c"strict")],
            _ => [(c"err_detect", c"crccheck+explode"), (c"strict", c"normal")],
        };
        let manners = [(c"threads", c"1"), (c"log_level_offset", SILENCE)];
        // SAFETY: a new context, with its own free function, set up before it is opened.
        unsafe {
            let owned =
                Owned::new((api.avcodec_alloc_context3)(decoder), api.avcodec_free_context)?;
            let context = owned.pointer();
            if let Some(parameters) = parameters {
                let status = (api.avcodec_parameters_to_context)(context, parameters.pointer());
                api.check(status, Fault::Corrupt)?;
            }
            for (option, value) in manners.into_iter().chain(strictness) {
                let status = (api.av_opt_set)(context, option.as_ptr(), value.as_ptr(), 0);
                api.check(status, Fault::Library)?;
            }
            api.check((api.avcodec_open2)(context, decoder, ptr::null_mut()), Fault::Corrupt)?;
            Ok(Self { api, context: owned })
        }
    }

    /// No packet means the end, after which it gives up the frames that it was holding back.
    pub fn send(&mut self, packet: Option<&Packet>) -> Result<(), Fault> {
        let packet = packet.map_or(ptr::null_mut(), Packet::pointer);
        // SAFETY: the context is open and ours. It takes its own reference to the packet's bytes.
        let status = unsafe { (self.api.avcodec_send_packet)(self.context.pointer(), packet) };
        self.api.check(status, Fault::Corrupt).map(drop)
    }

    pub fn receive(&mut self, frame: &mut Frame) -> Result<Received, Fault> {
        // SAFETY: the context is open, and both are ours.
        match unsafe { (self.api.avcodec_receive_frame)(self.context.pointer(), frame.pointer()) } {
            TRY_AGAIN => Ok(Received::NeedsPacket),
            END_OF_FILE => Ok(Received::End),
            status => self.api.check(status, Fault::Corrupt).map(|_| Received::Frame),
        }
    }

    pub fn flush(&mut self) {
        // SAFETY: the context is open and ours.
        unsafe { (self.api.avcodec_flush_buffers)(self.context.pointer()) }
    }
}
