//! Which process of a distributed job this is, so that its files can be told from the others'.

use std::path::{Path, PathBuf};
use std::{env, fs, process};

/// Where launchers put a process's rank in the whole job: torchrun and DeepSpeed, Open MPI, MPICH, and Slurm. Slurm is
/// last because it often starts one of the others, whose processes then all inherit the same number from it.
const RANK_VARIABLES: [&str; 4] = ["RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"];

pub(super) struct Process {
    /// It is safe in a file's name.
    host: String,
    rank: Option<u32>,
    id: u32,
}

impl Process {
    pub(super) fn current() -> Self {
        let name = fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
        let host = name.trim().replace(|it: char| !it.is_ascii_alphanumeric() && !"-.".contains(it), "_");
        Self {
            host: if host.is_empty() { "unknown".to_owned() } else { host },
            rank: RANK_VARIABLES.iter().find_map(|name| env::var(name).ok()?.trim().parse().ok()),
            id: process::id(),
        }
    }

    /// `folder` with `{host}` and `{rank}` filled in. A process that has no rank is a job of its own, so it takes 0.
    pub(super) fn expand(&self, folder: &Path) -> PathBuf {
        let Some(text) = folder.to_str() else { return folder.to_owned() };
        text.replace("{host}", &self.host).replace("{rank}", &self.rank.unwrap_or(0).to_string()).into()
    }

    /// The name of a whole recording, without its ending. Programs look for this name, so it must not change.
    pub(super) fn short_name(&self, device: u32) -> String {
        format!("vmheap-{}-device{device}", self.id)
    }

    pub(super) fn full_name(&self, device: u32) -> String {
        let rank = self.rank.map(|rank| format!("-rank{rank}")).unwrap_or_default();
        format!("vmheap-{}{rank}-{}-device{device}", self.host, self.id)
    }

    pub(super) fn comment(&self) -> String {
        let rank = self.rank.map(|rank| format!(", rank {rank}")).unwrap_or_default();
        format!("Host {}{rank}, process {}.", self.host, self.id)
    }
}
