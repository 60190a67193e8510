//! Packs the directory of `job run --workdir` into a tar file. Files that git would ignore are left out, and are
//! listed.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};

use gpucloud_api::images::{MAX_WORKDIR_MIB, bytes_to_mib};
use gpucloud_common::text::printable;
use gpucloud_common::units::format_mib;
use gpucloud_common::{Invalid, invalid};
use ignore::WalkBuilder;

use crate::error::Result;

/// At most this many ignored paths are listed.
const MAX_LISTED_PATHS: usize = 20;
/// Each entry adds about this much to the archive.
const HEADER_BYTES: u64 = 1024;

struct Selection {
    /// The relative paths to pack. A directory sorts before its contents.
    included: BTreeSet<PathBuf>,
    /// The relative paths that are left out, the shallowest first.
    ignored: Vec<String>,
    bytes: u64,
}

fn select_files(root: &Path) -> std::result::Result<Selection, Invalid> {
    // Outside a repository, a .gitignore in a parent directory belongs to some other project.
    let is_in_repository = root.ancestors().any(|directory| directory.join(".git").exists());
    let mut walk = WalkBuilder::new(root);
    walk.standard_filters(false)
        .git_ignore(true)
        .git_exclude(true)
        .parents(is_in_repository)
        .require_git(is_in_repository);
    let mut included = BTreeSet::new();
    let mut directories = Vec::new();
    let mut bytes = 0;
    let relative = |path: &Path| path.strip_prefix(root).unwrap_or(path).to_owned();
    for entry in walk.filter_entry(|entry| entry.file_name() != ".git").build() {
        let entry = entry.map_err(|error| invalid!("cannot read --workdir: {error}"))?;
        if let Some(error) = entry.error() {
            return Err(invalid!("cannot use a .gitignore: {error}"));
        }
        // The rules of a .gitignore in UTF-16 would silently match nothing.
        let rules = entry.path().join(".gitignore");
        if fs::read(&rules).is_ok_and(|bytes| bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff")) {
            return Err(invalid!("{} is in UTF-16, which git does not read either; save it as UTF-8", rules.display()));
        }
        let metadata = entry.metadata().map_err(|error| invalid!("cannot read --workdir: {error}"))?;
        bytes += HEADER_BYTES + if metadata.is_file() { metadata.len() } else { 0 };
        if bytes_to_mib(bytes) > MAX_WORKDIR_MIB {
            return Err(invalid!(
                "--workdir has more than {}, counting up to {}; list large data in \
                 .gitignore, and mount it with --share",
                format_mib(MAX_WORKDIR_MIB),
                entry.path().display()
            ));
        }
        if metadata.is_dir() {
            directories.push(entry.path().to_owned());
        }
        included.insert(relative(entry.path()));
    }
    let mut ignored = Vec::new();
    for entry in directories.iter().flat_map(fs::read_dir).flatten().flatten() {
        let path = entry.path();
        if entry.file_name() != ".git" && !included.contains(&relative(&path)) {
            ignored.push(format!("{}{}", relative(&path).display(), if path.is_dir() { "/" } else { "" }));
        }
    }
    ignored.sort_by_key(|name| (name.trim_end_matches('/').matches('/').count(), name.clone()));
    included.remove(Path::new(""));
    Ok(Selection { included, ignored, bytes })
}

fn append_entry(archive: &mut tar::Builder<File>, path: &Path, name: &Path) -> io::Result<()> {
    let metadata = path.symlink_metadata()?;
    let mut header = tar::Header::new_gnu();
    header.set_metadata(&metadata);
    if metadata.is_symlink() {
        archive.append_link(&mut header, name, fs::read_link(path)?)
    } else if metadata.is_dir() {
        archive.append_data(&mut header, name, io::empty())
    } else if metadata.is_file() {
        // The content must be exactly as long as the header says, even if the file is being written to.
        archive.append_data(&mut header, name, File::open(path)?.chain(io::repeat(0)).take(metadata.len()))
    } else {
        eprintln!("warning: {} is not a plain file, and is left out", printable(&name.to_string_lossy()));
        Ok(())
    }
}

pub fn pack(directory: &Path) -> Result<File> {
    let root = fs::canonicalize(directory).ok().filter(|root| root.is_dir());
    let root = root.ok_or_else(|| invalid!("--workdir: {} is not a directory", directory.display()))?;
    let Selection { included, ignored, bytes } = select_files(&root)?;
    let mut archive = tar::Builder::new(tempfile::tempfile()?);
    for name in &included {
        append_entry(&mut archive, &root.join(name), name)
            .map_err(|error| invalid!("cannot pack {}: {error}", name.display()))?;
    }
    eprintln!("Uploading {} files and directories, {}.", included.len(), format_mib(bytes_to_mib(bytes)));
    if !ignored.is_empty() {
        let unlisted = ignored.len().saturating_sub(MAX_LISTED_PATHS);
        let mut names: Vec<_> = ignored.into_iter().take(MAX_LISTED_PATHS).collect();
        if unlisted > 0 {
            names.push(format!("and {unlisted} more"));
        }
        eprintln!("Left out by .gitignore: {}", printable(&names.join(", ")));
    }
    let mut file = archive.into_inner()?;
    file.rewind()?;
    Ok(file)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rules_count_from_the_repository_down_and_in_any_line_ends() {
        let home = tempfile::tempdir().unwrap();
        let write = |name: &str, content: &[u8]| {
            fs::create_dir_all(home.path().join(name).parent().unwrap()).unwrap();
            fs::write(home.path().join(name), content).unwrap();
        };
        write(".gitignore", b"*.py\n");
        write("project/.gitignore", b"\xef\xbb\xbfdata/\r\n*.log\r\n!keep.log\r\n");
        for name in ["a.py", "data/x", "sub/keep.log", "sub/b.log", ".env"] {
            write(&format!("project/{name}"), b"");
        }
        let ignored = |name: &str| select_files(&home.path().join(name)).map(|selection| selection.ignored.join(" "));
        assert_eq!(ignored("project").unwrap(), "data/ sub/b.log");
        write("project/.git/HEAD", b"");
        assert_eq!([ignored("project").unwrap(), ignored("project/sub").unwrap()], ["data/ sub/b.log", "b.log"]);
        assert_eq!(select_files(&home.path().join("project")).unwrap().included.len(), 5);

        write("project/.gitignore", b"\xff\xfed\0a\0t\0a\0");
        assert!(ignored("project").unwrap_err().0.contains("UTF-8"));
        write("project/.gitignore", b"");
        File::create(home.path().join("project/data/x")).unwrap().set_len(3 << 30).unwrap();
        assert!(ignored("project").unwrap_err().0.contains("more than 2"));
    }
}
