//! Packs and unpacks a bundle's tar file.
//!
//! A bundle comes from a stranger. Unpacking it must not write outside the given directory, leave a link that leads
//! outside, or fill the disk.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::symlink;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use flate2::Compression;
use flate2::bufread::GzDecoder;
use flate2::write::GzEncoder;
use gpucloud_common::text::quoted;
use tar::{EntryType, Header};

/// A server with 2,000 PCI functions has about 45,000 members, in 50 MiB.
const MAX_MEMBERS: usize = 100_000;
const MAX_UNPACKED_BYTES: u64 = 128 << 20;
const MAX_FILE_BYTES: u64 = 1 << 20;
const MAX_PATH_DEPTH: usize = 32;
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

pub enum Member {
    Directory,
    File(Vec<u8>),
    Link(PathBuf),
}

pub type Members = BTreeMap<PathBuf, Member>;

/// Every member belongs to user 0 and has no time, so the archive says nothing about who made it.
pub fn pack(members: &Members) -> io::Result<Vec<u8>> {
    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::default()));
    for (path, member) in members {
        let header = |kind, mode, size| {
            let mut header = Header::new_gnu();
            header.set_entry_type(kind);
            header.set_mode(mode);
            header.set_size(size);
            header.set_uid(0);
            header.set_gid(0);
            header
        };
        match member {
            Member::Directory => archive.append_data(&mut header(EntryType::Directory, 0o755, 0), path, io::empty())?,
            Member::File(content) => {
                let mut header = header(EntryType::Regular, 0o644, content.len() as u64);
                archive.append_data(&mut header, path, content.as_slice())?;
            }
            Member::Link(target) => archive.append_link(&mut header(EntryType::Symlink, 0o777, 0), path, target)?,
        }
    }
    archive.into_inner()?.finish()
}

/// Unpacks a bundle into an empty directory. Nothing is written until the whole file has been checked.
pub fn unpack(file: &Path, directory: &Path) -> Result<()> {
    let members = read_members(file)?;
    for (path, member) in &members {
        check_links(path, member, &members).with_context(|| describe(path))?;
    }
    for (path, member) in &members {
        create(&directory.join(path), member).with_context(|| describe(path))?;
    }
    Ok(())
}

fn describe(path: &Path) -> String {
    format!("its member {}", quoted(&path.to_string_lossy()))
}

fn read_members(file: &Path) -> Result<Members> {
    let mut input = BufReader::new(File::open(file)?);
    // Some browsers decompress a download.
    let is_compressed = input.fill_buf()?.starts_with(&GZIP_MAGIC);
    let input: Box<dyn Read> = if is_compressed { Box::new(GzDecoder::new(input)) } else { Box::new(input) };
    let mut bytes = Vec::new();
    input.take(MAX_UNPACKED_BYTES + 1).read_to_end(&mut bytes).context("it is damaged or cut short")?;
    ensure!(bytes.len() as u64 <= MAX_UNPACKED_BYTES, "it holds more than {} MiB", MAX_UNPACKED_BYTES >> 20);

    let mut members = Members::new();
    for (index, entry) in tar::Archive::new(bytes.as_slice()).entries()?.enumerate() {
        ensure!(index < MAX_MEMBERS, "it has more than {MAX_MEMBERS} members");
        // The library's own message would repeat the file's bytes.
        let mut entry = entry.ok().context("it is not a tar archive, or is cut short")?;
        let path: PathBuf = entry.path()?.components().filter(|part| *part != Component::CurDir).collect();
        let member = read_member(&path, &mut entry).with_context(|| describe(&path))?;
        members.insert(path, member);
    }
    // A plain tar file has no checksum, but it ends with blocks of zeros.
    ensure!(bytes.ends_with(&[0; 1024]), "it is not a tar archive, or is cut short");
    Ok(members)
}

fn read_member(path: &Path, entry: &mut tar::Entry<impl Read>) -> Result<Member> {
    ensure!(path.components().all(is_name), "the path leads out of the bundle");
    ensure!(path.components().count() <= MAX_PATH_DEPTH, "the path is more than {MAX_PATH_DEPTH} directories deep");
    match entry.header().entry_type() {
        EntryType::Directory => Ok(Member::Directory),
        EntryType::Symlink => Ok(Member::Link(entry.link_name()?.context("the link has no target")?.into_owned())),
        EntryType::Regular => {
            ensure!(entry.size() <= MAX_FILE_BYTES, "the file is larger than {} MiB", MAX_FILE_BYTES >> 20);
            let mut content = Vec::new();
            entry.read_to_end(&mut content)?;
            Ok(Member::File(content))
        }
        _ => bail!("it is not a file, a directory or a symbolic link"),
    }
}

fn is_name(part: Component) -> bool {
    matches!(part, Component::Normal(_))
}

/// No member may lie below a link, and a link may go up only at its start and only as far as the bundle's root.
/// Together these rules keep every chain of links inside the bundle.
fn check_links(path: &Path, member: &Member, members: &Members) -> Result<()> {
    let is_link = |ancestor: &Path| matches!(members.get(ancestor), Some(Member::Link(_)));
    ensure!(!path.ancestors().skip(1).any(is_link), "it lies below a link");
    if let Member::Link(target) = member {
        let levels_up = target.components().take_while(|part| *part == Component::ParentDir).count();
        let stays_inside = levels_up < path.components().count() && target.components().skip(levels_up).all(is_name);
        ensure!(stays_inside, "the link leads out of the bundle");
    }
    Ok(())
}

fn create(path: &Path, member: &Member) -> io::Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    match member {
        Member::Directory => fs::create_dir_all(path),
        Member::File(content) => fs::write(path, content),
        Member::Link(target) => symlink(target, path),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bundle_that_unpacks_to_too_much_is_refused() {
        let directory = tempfile::tempdir().unwrap();
        let file = directory.path().join("bundle");
        File::create(&file).unwrap().set_len(MAX_UNPACKED_BYTES + 1).unwrap();
        let error = unpack(&file, &directory.path().join("out")).unwrap_err();
        assert_eq!(error.to_string(), "it holds more than 128 MiB");
    }
}
