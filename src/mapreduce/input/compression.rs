//! Reads every frame of a compressed file. A frame that is cut short or damaged is an error.

use std::io::{self, BufRead, Read};

use flate2::bufread::GzDecoder;
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};

use crate::mapreduce::limits::MAX_WINDOW_BYTES;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Compression {
    Bzip2,
    Gzip,
    Lz4,
    Xz,
    Zstd,
}

impl Compression {
    pub fn of(head: &[u8]) -> Option<Self> {
        match head {
            [0x1f, 0x8b, ..] => Some(Self::Gzip),
            // What `lz4 -l` writes.
            [0x02, 0x21, 0x4c, 0x18, ..] => Some(Self::Lz4),
            _ if infer::archive::is_bz2(head) => Some(Self::Bzip2),
            _ if infer::archive::is_lz4(head) => Some(Self::Lz4),
            _ if infer::archive::is_xz(head) => Some(Self::Xz),
            _ if infer::archive::is_zst(head) => Some(Self::Zstd),
            _ => None,
        }
    }

    pub fn read<'a>(self, stored: Box<dyn BufRead + 'a>) -> Box<dyn Read + 'a> {
        match self {
            Self::Bzip2 => Box::new(bzip2::bufread::MultiBzDecoder::new(stored)),
            Self::Gzip => Box::new(Gzip(Some(GzDecoder::new(stored)))),
            Self::Lz4 => Box::new(Lz4 { frame: lz4_flex::frame::FrameDecoder::new(stored), in_frame: false }),
            Self::Xz => {
                // The decoder's own tables take less than the mebibyte that is added.
                let kibibytes = (MAX_WINDOW_BYTES >> 10) + 1024;
                Box::new(lzma_rust2::XzReader::new_mem_limit(stored, true, kibibytes))
            }
            Self::Zstd => {
                let mut frame = FrameDecoder::new();
                frame.set_max_window_size(MAX_WINDOW_BYTES.into());
                Box::new(Zstd { stored, frame })
            }
        }
    }
}

/// Like gzip, and unlike `MultiGzDecoder`, it allows zero padding.
struct Gzip<R>(Option<GzDecoder<R>>);

impl<R: BufRead> Read for Gzip<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        while let Some(member) = &mut self.0 {
            let count = member.read(out)?;
            if count > 0 || out.is_empty() {
                return Ok(count);
            }
            let rest = member.get_mut();
            while rest.fill_buf()?.first() == Some(&0) {
                rest.consume(1);
            }
            if rest.fill_buf()?.is_empty() {
                self.0 = None;
            } else if let Some(done) = self.0.take() {
                self.0 = Some(GzDecoder::new(done.into_inner()));
            }
        }
        Ok(0)
    }
}

struct Lz4<R: Read> {
    frame: lz4_flex::frame::FrameDecoder<R>,
    in_frame: bool,
}

impl<R: BufRead> Read for Lz4<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        while !out.is_empty() && (self.in_frame || find_frame(self.frame.get_mut())?) {
            let count = self.frame.read(out)?;
            self.in_frame = count > 0;
            if self.in_frame {
                return Ok(count);
            }
        }
        Ok(0)
    }
}

struct Zstd<R> {
    stored: R,
    frame: FrameDecoder,
}

impl<R: BufRead> Read for Zstd<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let Self { stored, frame } = self;
        while frame.can_collect() == 0 {
            if !frame.is_finished() {
                frame
                    .decode_blocks(&mut *stored, BlockDecodingStrategy::UptoBlocks(1))
                    .map_err(io::Error::other)?;
                continue;
            }
            // The decoder leaves this comparison to its caller.
            if frame.get_checksum_from_data().is_some_and(|sum| Some(sum) != frame.get_calculated_checksum())
            {
                return Err(io::Error::other("a zstd frame has the wrong checksum"));
            }
            if !find_frame(stored)? {
                return Ok(0);
            }
            frame.reset(&mut *stored).map_err(io::Error::other)?;
        }
        frame.read(out)
    }
}

/// Passes the skippable frames that zstd and lz4 share, and tells whether anything follows.
fn find_frame(stored: &mut impl BufRead) -> io::Result<bool> {
    while let Some(0x50..=0x5f) = stored.fill_buf()?.first() {
        let mut header = [0; 8];
        stored.read_exact(&mut header)?;
        let [_, 0x2a, 0x4d, 0x18, length @ ..] = header else {
            return Err(io::Error::other("something else follows its last frame"));
        };
        let length = u32::from_le_bytes(length).into();
        if io::copy(&mut stored.by_ref().take(length), &mut io::sink())? < length {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    Ok(!stored.fill_buf()?.is_empty())
}
