//! Lists and deletes files in the ext4 file systems of a tenant's disk.
//!
//! Only confined tools read the disk. The host's kernel never mounts a file system that a guest has written.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::process::Output;

use anyhow::{Context, Result, ensure};
use gpucloud_common::text::printable;
use gpucloud_images::require_program;

use super::convert::{Converter, MAX_OUTPUT_BYTES, RAW};

const MAGIC_OFFSET: u64 = 1080;
const MAGIC: [u8; 2] = [0x53, 0xef];
const ROOT_INODE: u32 = 2;
const MAX_PARTITIONS: usize = 16;
/// Each query takes one run of debugfs.
const MAX_QUERIES: usize = 5000;
/// e2fsck's exit codes up to this one mean that the file system is sound now.
const REPAIRED: i32 = 3;

/// An entry of a directory.
#[derive(Clone)]
pub struct Entry {
    pub name: String,
    pub inode: u32,
    mode: u32,
}

impl Entry {
    pub fn root() -> Self {
        Self { name: String::new(), inode: ROOT_INODE, mode: libc::S_IFDIR }
    }

    /// `kind` is one of the `S_IF` constants.
    pub fn is(&self, kind: u32) -> bool {
        self.mode & libc::S_IFMT == kind
    }

    /// Parses a line of debugfs's `ls -p`, which is /INODE/MODE/USER/GROUP/NAME/SIZE/.
    fn parse(line: &str) -> Option<Self> {
        let ["", inode, mode, _, _, name, ..] = line.split('/').collect::<Vec<_>>()[..] else { return None };
        Some(Self { name: name.to_owned(), inode: inode.parse().ok()?, mode: u32::from_str_radix(mode, 8).ok()? })
    }
}

pub struct FileSystem<'a> {
    converter: &'a Converter<'a>,
    /// The file system's name for e2fsprogs: the disk's file, with the offset at which the file system begins.
    device: String,
    /// The output of each debugfs query so far.
    query_cache: HashMap<String, String>,
}

impl<'a> FileSystem<'a> {
    /// Finds the ext4 file systems in [`RAW`], which is either one file system or a disk with partitions.
    pub async fn all_on(converter: &'a Converter<'a>) -> Result<Vec<Self>> {
        let disk = File::open(converter.directory.join(RAW))?;
        let is_ext4 = |offset: &u64| {
            let mut magic = [0; 2];
            disk.read_exact_at(&mut magic, offset.saturating_add(MAGIC_OFFSET)).is_ok() && magic == MAGIC
        };
        let mut offsets = vec![0];
        if !is_ext4(&0) {
            let arguments = ["--noheadings", "--output", "START", RAW];
            let listed =
                converter.run_confined(&require_program("partx", "util-linux")?, &arguments, None).await?.stdout;
            let listed = String::from_utf8_lossy(&listed);
            offsets = listed
                .split_whitespace()
                .filter_map(|sector| sector.parse::<u64>().ok()?.checked_mul(512))
                .filter(is_ext4)
                .collect();
        }
        ensure!(offsets.len() <= MAX_PARTITIONS, "the disk has more than {MAX_PARTITIONS} partitions");
        let open = |offset| Self { converter, device: format!("{RAW}?offset={offset}"), query_cache: HashMap::new() };
        Ok(offsets.into_iter().map(open).collect())
    }

    async fn run(&self, program: &str, arguments: &[&str], highest_good_code: i32) -> Result<String> {
        let arguments = [arguments, &[&self.device]].concat();
        let Output { status, stdout, stderr } =
            self.converter.run_confined(&require_program(program, "e2fsprogs")?, &arguments, None).await?;
        let messages = printable(&String::from_utf8_lossy(&stderr));
        // The first line that either program writes there is its version.
        let cause = messages.lines().nth(1).unwrap_or_default();
        ensure!(status.code().is_some_and(|code| code <= highest_good_code), "{program} failed on the disk: {cause}");
        // debugfs exits with 0 even when a command has failed.
        ensure!(program != "debugfs" || cause.is_empty(), "debugfs failed on the disk: {cause}");

        Ok(String::from_utf8_lossy(&stdout).into_owned())
    }

    async fn query(&mut self, request: String) -> Result<&str> {
        if !self.query_cache.contains_key(&request) {
            ensure!(
                self.query_cache.len() < MAX_QUERIES,
                "the disk has more than {MAX_QUERIES} directories to search for credentials"
            );
            let answer = self.run("debugfs", &["-R", &request], 0).await?;
            self.query_cache.insert(request.clone(), answer);
            let all_bytes: usize = self.query_cache.values().map(String::len).sum();
            ensure!(all_bytes < MAX_OUTPUT_BYTES as usize, "the disk has too many files to search for credentials");
        }
        Ok(&self.query_cache[&request])
    }

    /// Replays the journal of a guest that was not shut down, and repairs any damage.
    pub async fn repair(&self) -> Result<()> {
        self.run("e2fsck", &["-fy"], REPAIRED).await.map(drop)
    }

    pub async fn list(&mut self, directory: &Entry) -> Result<Vec<Entry>> {
        let listing = self.query(format!("ls -p <{}>", directory.inode)).await?;
        Ok(listing.lines().filter_map(Entry::parse).filter(|entry| entry.inode != 0).collect())
    }

    pub async fn link_target(&mut self, link: &Entry) -> Result<String> {
        // A short target is in the inode itself.
        let facts = self.query(format!("stat <{}>", link.inode)).await?;
        match facts.lines().find_map(|line| line.strip_prefix("Fast link dest: \"")?.strip_suffix('"')) {
            Some(target) => Ok(target.to_owned()),
            None => self.query(format!("cat <{}>", link.inode)).await.map(String::from),
        }
    }

    /// Deletes the files, and then wipes all free space, so that no deleted file can be read back.
    pub async fn delete_and_wipe(self, inodes: Vec<u32>) -> Result<()> {
        // Files are named by their inode numbers, which keeps the tenant's file names out of commands. e2fsck then
        // removes all names of a cleared inode.
        let script = String::from_iter(inodes.iter().map(|inode| format!("clri <{inode}>\n")));
        std::fs::write(self.converter.directory.join("script"), script)?;
        super::intake::make_world_readable(&self.converter.directory.join("script"))?;
        self.run("debugfs", &["-w", "-f", "script"], 0).await?;
        self.repair().await?;
        // e2fsck discards free space only in a run that finds nothing to repair.
        self.run("e2fsck", &["-fy", "-E", "discard"], 0).await.map(drop).context("cannot wipe the disk's free space")
    }
}
