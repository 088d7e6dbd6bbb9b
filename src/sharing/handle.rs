//! The bytes that one process gives another so that it can import a block.
//!
//! | Bytes | Hold |
//! |---|---|
//! | 0 to 5 | `vmheap` |
//! | 6 and 7 | the version of this layout and of the protocol, little-endian |
//! | 8 to 23 | the device's UUID |
//! | 24 to 31 | the random part of the socket's name |
//! | 32 to 47 | the block's token |
//! | 48 to 127 | the socket's folder, filled up with zeros; all zeros for an abstract socket |

use std::ffi::OsStr;
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::io::retry_on_intr;
use rustix::rand::{GetRandomFlags, getrandom};

use super::SharingError;
use crate::driver::share::DeviceUuid;
use crate::error::Result;

const MAGIC: &[u8; 6] = b"vmheap";
const VERSION: u16 = 1;
const VERSION_AT: usize = 6;
const DEVICE_AT: usize = 8;
const SOCKET_AT: usize = 24;
const TOKEN_AT: usize = 32;
const FOLDER_AT: usize = 48;
/// With the socket's own name, a folder this long still fits the 107 bytes of a socket's path.
const LONGEST_FOLDER: usize = ShareHandle::SIZE - FOLDER_AT;

/// The kernel gives up to 256 random bytes in one piece.
fn random<const N: usize>() -> Result<[u8; N], SharingError> {
    let mut bytes = [0; N];
    retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))
        .map_err(SharingError::system("get random bytes"))?;
    Ok(bytes)
}

/// Names one export of one block. It is random, so it cannot be guessed and does not recur.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Token(pub(super) [u8; 16]);

impl Token {
    pub(super) fn random() -> Result<Self, SharingError> {
        random().map(Self)
    }
}

/// Names one exporting heap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct SocketId([u8; 8]);

/// Where an exporting heap listens.
#[derive(Clone, Debug)]
pub(super) struct SocketName {
    pub(super) id: SocketId,
    /// `None` for an abstract socket, which has no file and is known only within its network namespace.
    pub(super) folder: Option<PathBuf>,
}

impl SocketName {
    pub(super) fn random(folder: Option<&Path>) -> Result<Self, SharingError> {
        let mut name = Self { id: SocketId(random()?), folder: None };
        if let Some(given) = folder {
            // The importer has a working directory of its own.
            let absolute =
                std::path::absolute(given).ok().filter(|it| it.as_os_str().len() <= LONGEST_FOLDER);
            name.folder = Some(absolute.ok_or_else(|| {
                SharingError::System(format!(
                    "cannot listen in FLAGS_vmm_share_dir={}: its full path must have at most {LONGEST_FOLDER} bytes",
                    given.display()
                ))
            })?);
        }
        Ok(name)
    }

    /// The name without the folder. A handle can lead to no socket but one that is named like this.
    pub(super) fn file_name(&self) -> String {
        format!("vmheap-{:016x}", u64::from_be_bytes(self.id.0))
    }

    pub(super) fn path(&self) -> Option<PathBuf> {
        self.folder.as_ref().map(|folder| folder.join(self.file_name()))
    }
}

/// What another process needs to [import](crate::Heap::import) a block. Send it its [bytes](Self::to_bytes) by any means.
///
/// Handles are equal exactly if they are of the same export of the same block. A handle is a secret: any process of the
/// same user that has it can read and write the block, so it prints as nothing but its type.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct ShareHandle([u8; Self::SIZE]);

impl ShareHandle {
    /// How many bytes a handle has.
    pub const SIZE: usize = 128;

    pub(super) fn new(device: DeviceUuid, socket: &SocketName, token: Token) -> Self {
        let folder = socket.folder.as_ref().map_or(&[][..], |folder| folder.as_os_str().as_bytes());
        let fields = [&MAGIC[..], &VERSION.to_le_bytes(), &device.0, &socket.id.0, &token.0, folder].concat();
        let mut bytes = [0; Self::SIZE];
        bytes[..fields.len()].copy_from_slice(&fields);
        Self(bytes)
    }

    /// The bytes to send.
    pub fn to_bytes(&self) -> [u8; Self::SIZE] {
        self.0
    }

    /// The handle that gave these bytes. Only an import shows whether its block is still there.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let malformed = |why: String| Err(SharingError::MalformedHandle(why).into());
        let Ok(handle) = bytes.try_into().map(Self) else {
            return malformed(format!("a handle has {} bytes, not {}", Self::SIZE, bytes.len()));
        };
        if !bytes.starts_with(MAGIC) {
            return malformed("a handle begins with `vmheap`".into());
        }
        let version = u16::from_le_bytes(handle.field(VERSION_AT));
        if version != VERSION {
            return malformed(format!(
                "they are of version {version}, and this release reads version {VERSION}"
            ));
        }
        let (folder, filling) = bytes[FOLDER_AT..].split_at(handle.folder().len());
        if folder.first().is_some_and(|&first| first != b'/') || filling.iter().any(|&byte| byte != 0) {
            return malformed("the socket's folder is not a full path".into());
        }
        Ok(handle)
    }

    /// The number that this process has for the GPU that the block is on. The exporter may know it by another.
    #[cfg(feature = "cuda")]
    pub fn device(&self) -> Result<u32> {
        crate::driver::cuda::ordinal_of(self.device_uuid())
    }

    fn field<const N: usize>(&self, start: usize) -> [u8; N] {
        std::array::from_fn(|index| self.0[start + index])
    }

    fn folder(&self) -> &[u8] {
        self.0[FOLDER_AT..].split(|&byte| byte == 0).next().unwrap_or_default()
    }

    pub(super) fn device_uuid(&self) -> DeviceUuid {
        DeviceUuid(self.field(DEVICE_AT))
    }

    pub(super) fn socket(&self) -> SocketName {
        let folder = Some(self.folder()).filter(|it| !it.is_empty()).map(|it| OsStr::from_bytes(it).into());
        SocketName { id: SocketId(self.field(SOCKET_AT)), folder }
    }

    pub(super) fn token(&self) -> Token {
        Token(self.field(TOKEN_AT))
    }
}

impl fmt::Debug for ShareHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ShareHandle").finish_non_exhaustive()
    }
}
